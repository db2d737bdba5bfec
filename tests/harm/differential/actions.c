/* The steps of a random program. Each gives 0, or an error that every watch must give too. */
#include <dlfcn.h>
#include <sys/resource.h>

#include "actor.h"

#define WORD sizeof(uint64_t)
#define PICK(bound) draw(&actor->random, bound)
#define KIND(name) (1u << (name))
#define FILES (KIND(FILE_SHARED) | KIND(FILE_PRIVATE))
#define MAPPED (KIND(ANONYMOUS) | KIND(SHARED) | FILES)
#define ANY (~0u)

static void mark(struct actor *actor, struct buffer *buffer)
{
	buffer->mark = PICK(UINT64_MAX);
	memcpy(buffer->start, &buffer->mark, WORD);
}

static bool marks_hold(const struct actor *actor)
{
	for (const struct buffer *it = actor->buffers; it < actor->buffers + COUNT(actor->buffers); it++)
		if (it->kind && memcmp(it->start, &it->mark, WORD))
			return false;
	return true;
}

static size_t pick_pages(struct actor *actor)
{
	return (2 + PICK(1 << PICK(7))) * PAGE;
}

/* Whole pages of a mapped buffer, past its first. */
static char *pick_part(struct actor *actor, const struct buffer *buffer, size_t *len)
{
	size_t pages = buffer->len / PAGE, first = 1 + PICK(pages - 1);

	*len = (1 + PICK(pages - first)) * PAGE;
	return buffer->start + first * PAGE;
}

static int must_be_right(int result)
{
	CHECK(result != WRONG_BYTES);
	return result;
}

static int send_all(struct actor *actor, struct buffer *buffer)
{
	int error = transfer(actor->device, buffer->start + WORD, buffer->len - WORD, PINFOLD_LOCAL_WRITE);

	actor->report->buffers_sent += !error;
	return must_be_right(error);
}

static int send_part(struct actor *actor, struct buffer *buffer)
{
	static const uint32_t rights[] = { 0, PINFOLD_LOCAL_WRITE, PINFOLD_LOCAL_WRITE, PINFOLD_REMOTE_WRITE };
	size_t from = WORD + PICK(buffer->len - 3 * WORD), len = 2 * WORD + PICK(buffer->len - from - 2 * WORD);

	return must_be_right(transfer(actor->device, buffer->start + from, len, rights[PICK(COUNT(rights))]));
}

static void release(struct actor *actor, struct buffer *buffer)
{
	if (buffer->kind == HEAP)
		free(buffer->start);
	if (KIND(buffer->kind) & MAPPED)
		OK(munmap(buffer->start, buffer->len));
	if (KIND(buffer->kind) & FILES)
		close(buffer->file);
	if (buffer->kind == BREAK && actor->alone && sbrk(0) == buffer->start + buffer->len)
		sbrk(-buffer->len);
	buffer->kind = UNUSED;
}

static bool has(const struct actor *actor, enum memory kind)
{
	for (size_t i = 0; i < COUNT(actor->buffers); i++)
		if (actor->buffers[i].kind == kind)
			return true;
	return false;
}

static int allocate(struct actor *actor, struct buffer *buffer)
{
	static const enum memory kinds[] = { HEAP, HEAP, HEAP, ANONYMOUS, ANONYMOUS, ANONYMOUS, SHARED,
					     FILE_SHARED, FILE_PRIVATE, BREAK, GLOBAL, STACK };
	struct buffer new = { .kind = kinds[PICK(COUNT(kinds))], .file = -1 };
	int sharing = new.kind == SHARED || new.kind == FILE_SHARED ? MAP_SHARED : MAP_PRIVATE;

	release(actor, buffer);
	new.len = pick_pages(actor);
	if ((new.kind == BREAK && !actor->alone) || (new.kind >= GLOBAL && has(actor, new.kind)))
		new.kind = HEAP;
	if (KIND(new.kind) & FILES) {
		if ((new.file = memfd_create("buffer", MFD_CLOEXEC)) < 0)
			return -errno;
		OK(ftruncate(new.file, new.len));
	}
	if (new.kind == HEAP) {
		new.len = 64 + PICK(new.len);
		new.start = malloc(new.len) ?: MAP_FAILED;
	} else if (new.kind == BREAK) {
		new.start = sbrk(new.len);
	} else if (new.kind >= GLOBAL) {
		new.len = OWN_BYTES;
		new.start = new.kind == GLOBAL ? actor->global : actor->stack;
	} else {
		new.start = mmap(NULL, new.len, READ_WRITE, sharing | (new.file < 0 ? MAP_ANONYMOUS : 0), new.file, 0);
	}
	if (new.start == MAP_FAILED)
		return -errno;
	*buffer = new;
	mark(actor, buffer);
	return send_all(actor, buffer);
}

static int resize(struct actor *actor, struct buffer *buffer)
{
	size_t len = pick_pages(actor);
	char *start;

	if (buffer->patched)
		return 0;
	if (buffer->kind == HEAP)
		start = realloc(buffer->start, len) ?: MAP_FAILED;
	else if (PICK(2))
		start = mremap(buffer->start, buffer->len, len, MREMAP_MAYMOVE);
	else
		start = mremap(buffer->start, buffer->len, len, MREMAP_MAYMOVE | MREMAP_FIXED, map(NULL, len));
	if (start == MAP_FAILED)
		return -errno;
	buffer->start = start;
	buffer->len = len;
	return send_all(actor, buffer);
}

static int discard(struct actor *actor, struct buffer *buffer)
{
	static const int advice[] = { MADV_DONTNEED, MADV_DONTNEED, MADV_FREE, MADV_REMOVE, MADV_COLD };
	size_t len;
	char *part = pick_part(actor, buffer, &len);

	return madvise(part, len, advice[PICK(COUNT(advice))]) ? -errno : send_all(actor, buffer);
}

/* A held key goes on reaching the old pages. */
static int replace_under_a_lease(struct actor *actor, struct buffer *buffer)
{
	uint64_t old = 1 + PICK(UINT32_MAX);
	pinfold_lease lease;
	size_t len;
	char *part = pick_part(actor, buffer, &len);
	int error;

	memcpy(part, &old, WORD);
	error = pinfold_acquire(actor->device->domain, 0, part, len, PINFOLD_LOCAL_WRITE, &lease);
	if (error)
		return error;
	map(part, len);
	buffer->patched = true;
	error = send_all(actor, buffer);
	CHECK(device_read(actor->device, &lease, part) == old);
	pinfold_release(&lease);
	return error;
}

static int protect_for_a_while(struct actor *actor, struct buffer *buffer)
{
	size_t len;
	char *part = pick_part(actor, buffer, &len);
	int error;

	if (mprotect(part, len, PICK(2) ? PROT_READ : PROT_NONE))
		return -errno;
	error = transfer(actor->device, buffer->start + WORD, part - buffer->start - WORD, PINFOLD_LOCAL_WRITE);
	OK(mprotect(part, len, READ_WRITE));
	return must_be_right(error) ?: send_all(actor, buffer);
}

static int truncate_the_file(struct actor *actor, struct buffer *buffer)
{
	OK(ftruncate(buffer->file, 0));
	OK(ftruncate(buffer->file, buffer->len));
	mark(actor, buffer);
	return send_all(actor, buffer);
}

/* NIC 1 only counts. */
static int take_a_second_nics_keys(struct actor *actor, struct buffer *buffer)
{
	pinfold_lease lease;
	pinfold_keys keys;
	int error = pinfold_acquire(actor->device->domain, 0, buffer->start, buffer->len, 0, &lease);

	if (error)
		return error;
	error = pinfold_lease_keys(&lease, 1, &keys);
	pinfold_release(&lease);
	return error;
}

static int repeat(struct actor *actor, struct buffer *buffer)
{
	long misses = 0;

	if (!actor->alone || buffer->patched)
		return send_all(actor, buffer);
	while (!hits(actor->device->domain, buffer->start, buffer->len) && ++misses < 24)
		continue;
	raise_to(&actor->report->misses_in_a_row, misses);
	return send_all(actor, buffer);
}

static int count_work(struct actor *actor, struct buffer *buffer)
{
	long before = system_calls;

	use(actor->device->domain, 0, buffer->start, buffer->len);
	if (actor->alone) {
		actor->report->system_calls += system_calls - before;
		actor->report->counted_acquires++;
	}
	return 0;
}

static int fork_a_child(struct actor *actor, struct buffer *buffer)
{
	bool transfers = PICK(2);
	pid_t child = fork();

	if (!child) {
		if (transfers) {
			/* A ring is quicker to set up, but an older kernel's cannot take buffers one by one. */
			struct device *own = (linux_at_least(5, 19) ? open_ring : open_device)(NULL);

			OK(transfer(own, malloc(PAGE), PAGE, PINFOLD_LOCAL_WRITE));
			close_device(own);
		}
		_exit(!marks_hold(actor));
	}
	if (child < 0)
		return -errno;
	if (actor->alone)
		raise_to(&actor->report->idle_bytes_after_fork, counter(actor->device->domain, "pinned_bytes"));
	/* A child that failed with no cache too would pass the comparison. */
	CHECK(!wait_for(child));
	return 0;
}

static int load_a_library(struct actor *actor, struct buffer *buffer)
{
	/* Threads would race for the library's array. */
	static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;
	void *plugin = open_plugin();
	int error;

	pthread_mutex_lock(&turn);
	error = transfer(actor->device, (char *)dlsym(plugin, "plugin_array") + 64, 128 * KIB, PINFOLD_LOCAL_WRITE);
	pthread_mutex_unlock(&turn);
	OK(dlclose(plugin));
	return must_be_right(error);
}

/* With little address space, or no free descriptor, a new mapping can still be sent. */
static int work_under_a_limit(struct actor *actor, struct buffer *buffer)
{
	int resource = PICK(2) ? RLIMIT_AS : RLIMIT_NOFILE, error = 0;
	struct rlimit usual;

	if (!actor->alone)
		return 0;
	OK(getrlimit(resource, &usual));
	OK(setrlimit(resource, &(struct rlimit){ resource == RLIMIT_AS ? status_bytes("VmSize:") + 128 * MIB : 3,
						 usual.rlim_max }));
	for (int i = 0; i < 3 && !error; i++) {
		struct buffer new = { .len = pick_pages(actor) };

		new.start = map(NULL, new.len);
		error = send_all(actor, &new) ?: send_all(actor, buffer);
		OK(munmap(new.start, new.len));
	}
	OK(setrlimit(resource, &usual));
	return error;
}

static const struct action {
	const char *name;
	int (*run)(struct actor *actor, struct buffer *buffer);
	unsigned int kinds, weight;
} actions[] = {
#define ACTION(run, kinds, weight) { #run, run, kinds, weight }
	ACTION(allocate, ANY, 18),
	ACTION(send_all, ANY, 12),
	ACTION(send_part, ANY, 20),
	ACTION(resize, KIND(HEAP) | KIND(ANONYMOUS), 10),
	ACTION(discard, MAPPED, 10),
	ACTION(replace_under_a_lease, KIND(ANONYMOUS) | KIND(SHARED), 5),
	ACTION(protect_for_a_while, MAPPED, 6),
	ACTION(truncate_the_file, FILES, 8),
	ACTION(take_a_second_nics_keys, ANY, 4),
	ACTION(repeat, KIND(HEAP) | KIND(ANONYMOUS), 3),
	ACTION(count_work, ANY, 8),
	ACTION(fork_a_child, ANY, 1),
	ACTION(load_a_library, ANY, 1),
	ACTION(work_under_a_limit, ANY, 1),
};

static const struct action *pick_action(struct actor *actor, enum memory kind)
{
	const struct action *picked = actions;
	unsigned int total = 0;

	for (const struct action *it = actions; kind && it < actions + COUNT(actions); it++)
		if ((it->kinds & KIND(kind)) && PICK(total += it->weight) < it->weight)
			picked = it;
	return picked;
}

void take_a_step(struct actor *actor, struct outcome *outcome)
{
	struct buffer *buffer = &actor->buffers[PICK(COUNT(actor->buffers))];
	const struct action *action = pick_action(actor, buffer->kind);

	snprintf(outcome->action, sizeof(outcome->action), "%s", action->name);
	outcome->result = action->run(actor, buffer);
	CHECK(marks_hold(actor));
}

void free_buffers(struct actor *actor)
{
	for (size_t i = COUNT(actor->buffers); i--;)
		release(actor, &actor->buffers[i]);
}
