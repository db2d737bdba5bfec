/*
 * Threads that make random ioctls, a few of them garbled, while they change the memory and the PDs
 * under one another. SEED and ROUNDS choose the run; the threads' interleaving is left to chance.
 */
#include <stdatomic.h>

#include "device.h"

#define THREADS 4
#define STEPS 250
#define PAGES 64
#define REGIONS 24
#define MEMLOCK (96 * PAGE)

static int fd, file;
static char *arena;
static const volatile uint32_t *status;
static pthread_barrier_t barrier;
static atomic_long successes[PINFOLD_NR_CLOSE + 1];
static struct nic nics[THREADS];
static _Atomic(uint32_t) pd_handles[THREADS], pdns[THREADS];
static __thread unsigned int seed;

static uint32_t below(uint32_t bound)
{
	return rand_r(&seed) % bound;
}

/* A region number always names the same range, so that most calls are sound. */
static char *start_of(uint32_t region)
{
	return arena + region * 7 % (PAGES - 8) * PAGE;
}

static size_t length_of(uint32_t region)
{
	return (1 + region % 8) * PAGE;
}

static bool is_documented(int err)
{
	static const int known[] = {
		0, E2BIG, EINVAL, EOPNOTSUPP, EACCES, EBADF, ENOENT, EEXIST, EFAULT, ENOMEM, EDQUOT,
		ESTALE, EAGAIN, ENODEV,
	};

	for (size_t i = 0; i < COUNT(known); i++)
		if (err == -known[i])
			return true;
	return false;
}

static void submit(int nr, const void *cmd, size_t size)
{
	uint32_t words[PAGE / 4];
	int err;

	memcpy(memset(words, 0, sizeof(words)), cmd, size);
	words[0] = size;
	if (!below(8))
		words[below(size / 4)] ^= below(4) ? 1u << below(32) : UINT32_MAX;
	err = call(fd, _IO(PINFOLD_IOC_TYPE, nr), words);
	if (!is_documented(err))
		OK(err);
	successes[nr] += !err;
}

#define SUBMIT(nr, type, ...) \
	submit(PINFOLD_NR_##nr, &(struct pinfold_ioc_##type){ __VA_ARGS__ }, sizeof(struct pinfold_ioc_##type))

static void make_call(void)
{
	uint32_t region = below(REGIONS), owner = below(THREADS), choice = below(200);
	size_t skip = below(2) * below(length_of(region)), len = length_of(region) - skip;
	uintptr_t addr = (uintptr_t)start_of(region) + skip;

	if (choice < 55)
		SUBMIT(PIN, pin, .flags = below(2), .region = region, .addr = addr - skip, .len = len + skip);
	else if (choice < 85)
		SUBMIT(UNPIN, unpin, .region = region);
	else if (choice < 125)
		SUBMIT(CHECK, check, .flags = below(2), .region = region, .addr = addr, .len = len);
	else if (choice < 180)
		SUBMIT(REGISTER, register, .access = below(16), .region = region, .nic = below(3),
		       .addr = addr, .len = len);
	else if (choice < 192)
		SUBMIT(ADD_NIC, add_nic, .uverbs_fd = nics[owner].uverbs_fd, .pd_handle = pd_handles[owner],
		       .pdn = pdns[owner], .device_index = nics[owner].device_index);
	else if (choice < 196)
		SUBMIT(ACK, ack, .reserved = 0);
	else if (choice < 199)
		SUBMIT(INFO, info, .out_abi = 0);
	else
		SUBMIT(CLOSE, close, .reserved = 0);
}

/* Never leaves a hole, which the C library might fill. Any of these may fail. */
static void change_memory(void)
{
	static const int protections[] = { PROT_NONE, PROT_READ, RW, RW, RW };
	static const int advice[] = { MADV_DONTNEED, MADV_FREE, MADV_PAGEOUT, MADV_REMOVE, MADV_POPULATE_WRITE };
	size_t offset = below(PAGES - 4) * PAGE, len = (1 + below(4)) * PAGE;
	uint32_t choice = below(100);
	char *addr = arena + offset;

	if (choice < 20)
		map_over(addr, len, 0);
	else if (choice < 35)
		mmap(addr, len, RW, MAP_FIXED | (below(2) ? MAP_SHARED : MAP_PRIVATE), file, offset);
	else if (choice < 60)
		mprotect(addr, len, protections[below(COUNT(protections))]);
	else if (choice < 90)
		madvise(addr, len, advice[below(COUNT(advice))]);
	else if (choice < 98)
		fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, len);
	else
		IN_CHILD(EQUAL(ack(fd), -EPERM));
}

static void replace_pd(long me)
{
	if (!ibv_dealloc_pd(nics[me].pd))
		allocate_pd(&nics[me]);
	pd_handles[me] = nics[me].pd_handle;
	pdns[me] = nics[me].pdn;
}

/* With every thread at rest, a word of zero must tell the truth. */
static long audit(void)
{
	long clean = 0;

	TRUE(USAGE.bytes <= (long)MEMLOCK);
	TRUE(read_number("/proc/self/status", "VmPin:") * 1024 <= (long)MEMLOCK);
	for (uint32_t region = 0; region < REGIONS; region++) {
		int err = status[region] ? -ENOENT : check(fd, region, start_of(region), length_of(region), 0);

		/* A garbled call may have pinned some other range under this number. */
		TRUE(!err || err == -ENOENT || err == -EINVAL);
		clean += !err;
	}
	return clean;
}

static void *exercise(void *number)
{
	long me = (long)number, clean = 0;

	seed = setting("SEED", 1) * THREADS + me;
	for (long round = setting("ROUNDS", 12); round > 0; round--) {
		for (int step = 0; step < STEPS; step++)
			if (!below(40))
				replace_pd(me);
			else if (!below(6))
				change_memory();
			else
				make_call();
		pthread_barrier_wait(&barrier);
		if (me == 0)
			clean += audit();
		pthread_barrier_wait(&barrier);
	}
	return (void *)clean;
}

TEST(exerciser)
{
	pthread_t threads[THREADS];

	become_user(MEMLOCK);
	fd = open_device();
	status = map_status(fd);
	arena = map_filled(PAGES * PAGE, 'a');
	file = memfd_of(PAGES * PAGE);
	OK(pthread_barrier_init(&barrier, NULL, THREADS));
	for (long i = 0; i < THREADS; i++)
		nics[i] = open_nic(i % 2 ? "rxe1" : "rxe0");
	for (long i = 1; i < THREADS; i++)
		OK(pthread_create(&threads[i], NULL, exercise, (void *)i));
	TRUE(exercise(0));
	for (long i = 1; i < THREADS; i++)
		OK(pthread_join(threads[i], NULL));

	printf("seed %ld; successes by ioctl:", setting("SEED", 1));
	for (int nr = PINFOLD_NR_INFO; nr <= PINFOLD_NR_CLOSE; nr++) {
		printf(" %ld%s", successes[nr], nr == PINFOLD_NR_CLOSE ? "\n" : "");
		TRUE(successes[nr]);
	}
	OK(empty(fd));
	OK(USAGE.regions || USAGE.bytes || USAGE.mrs || read_number("/proc/self/status", "VmPin:"));
	for (long i = 0; i < THREADS; i++)
		OK(ibv_dealloc_pd(nics[i].pd));
}

static atomic_long mrs_made;

/* Goes on until the device is gone. */
static void *register_and_let_go(void *shared)
{
	struct nic nic = *(struct nic *)shared;
	int own = open_device(), err;

	do {
		OK(pin(own, 0, arena, PAGE, WRITE));
		err = add_nic(own, &nic);
		for (int i = 0; i < 4 && !err; i++, mrs_made++)
			err = make_mr(own, 0, &nic, arena, PAGE, WRITABLE);
		OK(empty(own));
	} while (!err);
	EQUAL(err, -ENODEV);
	OK(close(own));
	return NULL;
}

/* Deletes rxe1. */
NAMED_TEST(a_link_is_deleted_under_busy_threads)
{
	struct nic nic = open_nic("rxe1");
	pthread_t threads[2];
	FILE *deletion;

	arena = map_filled(PAGE, 'a');
	for (size_t i = 0; i < COUNT(threads); i++)
		OK(pthread_create(&threads[i], NULL, register_and_let_go, &nic));
	EVENTUALLY(mrs_made > 20);
	deletion = popen("rdma link delete rxe1", "r");
	for (size_t i = 0; i < COUNT(threads); i++)
		OK(pthread_join(threads[i], NULL));
	OK(ibv_close_device(nic.context));
	OK(pclose(deletion));
}
