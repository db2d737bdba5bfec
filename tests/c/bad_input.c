/* The C interface, used wrongly: each mistake is named, and no output is written. */
#include "books.h"

#define NULL_REFUSED(call) REFUSED(call, EINVAL, "null")

static void nulls(pinfold_domain *domain, char *memory)
{
	struct pinfold_lease lease;
	struct pinfold_keys keys;
	uint64_t value;
	uint32_t nic;

	NULL_REFUSED(pinfold_domain_open(NULL, NULL));
	NULL_REFUSED(pinfold_domain_close(NULL));
	NULL_REFUSED(pinfold_domain_add_pd(NULL, (void *)memory, &nic));
	NULL_REFUSED(pinfold_domain_add_pd(domain, NULL, &nic));
	NULL_REFUSED(pinfold_domain_add_registrar(NULL, &books_ops, NULL, &nic));
	NULL_REFUSED(pinfold_domain_add_registrar(domain, NULL, NULL, &nic));
	NULL_REFUSED(pinfold_domain_add_registrar(domain, &books_ops, NULL, NULL));
	NULL_REFUSED(pinfold_acquire(NULL, 0, memory, 1, 0, &lease));
	NULL_REFUSED(pinfold_acquire(domain, 0, NULL, 1, 0, &lease));
	NULL_REFUSED(pinfold_acquire(domain, 0, memory, 1, 0, NULL));
	NULL_REFUSED(pinfold_lease_keys(NULL, 0, &keys));
	NULL_REFUSED(pinfold_invalidate(NULL, memory, 1));
	NULL_REFUSED(pinfold_invalidate_deferred(NULL, memory, 1));
	NULL_REFUSED(pinfold_flush(NULL));
	NULL_REFUSED(pinfold_stat(NULL, "hits", &value));
	NULL_REFUSED(pinfold_stat(domain, NULL, &value));
	NULL_REFUSED(pinfold_stat(domain, "hits", NULL));
	pinfold_release(NULL);
	pinfold_region_release(NULL);

	/* Again where the call would hit. */
	OK(pinfold_acquire(domain, 0, memory, 1, 0, &lease));
	NULL_REFUSED(pinfold_acquire(domain, 0, memory, 1, 0, NULL));
	NULL_REFUSED(pinfold_lease_keys(&lease, 0, NULL));
	REFUSED(pinfold_lease_keys(&lease, 77, &keys), EINVAL, "no NIC 77");
	pinfold_release(&lease);
}

static void requests(pinfold_domain *domain, struct books *books, char *memory)
{
	struct pinfold_lease lease, untouched;
	uint64_t value = 7;

	memset(&lease, 0x5a, sizeof(lease));
	untouched = lease;
	REFUSED(pinfold_acquire(domain, UINT32_MAX, memory, 1, 0, &lease), EINVAL, "no NIC");
	REFUSED(pinfold_acquire(domain, 0, memory, 1, 1 << 20, &lease), EINVAL, "access flag");
	REFUSED(pinfold_acquire(domain, 0, memory, SIZE_MAX, 0, &lease), EINVAL, "wraps");
	REFUSED(pinfold_invalidate(domain, memory, SIZE_MAX), EINVAL, "wraps");
	REFUSED(pinfold_stat(domain, "hist", &value), ENOENT, "the nearest is hits");
	REFUSED(pinfold_domain_add_io_uring(domain, -1, 8, &books->nic), EBADF, "io_uring");

	books->error = -EIO;
	REFUSED(pinfold_acquire(domain, 0, memory + PAGE, 1, 0, &lease), EIO, "NIC 0");
	OK(mprotect(memory + PAGE, PAGE, PROT_READ));
	REFUSED(pinfold_acquire(domain, 0, memory + PAGE, 1, PINFOLD_LOCAL_WRITE, &lease), EFAULT, "read-only");
	books->error = 0;
	CHECK(!memcmp(&lease, &untouched, sizeof(lease)) && value == 7 && !counter(domain, "leases"));

	OK(pinfold_acquire(domain, 0, NULL, 0, 0, &lease));
	CHECK(!lease.keys.lkey && !lease.keys.rkey);
	pinfold_release(&lease);
}

/* On the heap and no longer than it says, so that a sanitizer sees any read past its end. */
static void *resized(const void *original, size_t original_size, size_t size)
{
	void *copy = calloc(1, size);

	memcpy(copy, original, size < original_size ? size : original_size);
	memcpy(copy, &size, sizeof(size));
	return copy;
}

static int add_sized(pinfold_domain *domain, size_t size, char last_byte)
{
	char *ops = resized(&books_ops, sizeof(books_ops), size);
	uint32_t nic;
	int result;

	ops[size - 1] |= last_byte;
	result = pinfold_domain_add_registrar(domain, (void *)ops, NULL, &nic);
	free(ops);
	return result;
}

static int open_sized(size_t size, char last_byte)
{
	struct pinfold_config original = { .max_bytes = 1 << 20 };
	char *config = resized(&original, sizeof(original), size);
	pinfold_domain *domain = NULL;
	int result;

	config[size - 1] |= last_byte;
	result = pinfold_domain_open((void *)config, &domain);
	free(config);
	if (result) {
		CHECK(!domain);
		return result;
	}
	CHECK(counter(domain, "max_bytes") == 1 << 20);
	return pinfold_domain_close(domain);
}

static void sizes(pinfold_domain *domain)
{
	struct pinfold_registrar_ops half = { .size = sizeof(half), .reg = books_ops.reg };
	size_t first_ops = offsetof(struct pinfold_registrar_ops, reg_request);
	uint32_t nic;

	OK(add_sized(domain, first_ops, 0));
	OK(add_sized(domain, sizeof(books_ops) + 64, 0));
	REFUSED(add_sized(domain, first_ops - sizeof(void *), 0), EINVAL, "size");
	REFUSED(add_sized(domain, sizeof(books_ops) + 64, 1), E2BIG, "upgrade");
	REFUSED(pinfold_domain_add_registrar(domain, &half, NULL, &nic), EINVAL, "dereg");

	OK(open_sized(sizeof(struct pinfold_config) + 64, 0));
	REFUSED(open_sized(sizeof(size_t), 0), EINVAL, "size");
	REFUSED(open_sized(1 << 20, 0), EINVAL, "size");
	REFUSED(open_sized(sizeof(struct pinfold_config) + 64, 1), E2BIG, "upgrade");
}

static void settings(void)
{
	static const char *const wrong[][3] = {
		{ "PINFOLD_MAX_BYTES", "-1", "such as" },
		{ "PINFOLD_MAX_REGIONS", "many", "whole number" },
		{ "PINFOLD_MAX_BYTE", "1M", "the nearest is PINFOLD_MAX_BYTES" },
		{ "PINFOLD_WATCH", "ufd", "the nearest is uffd" },
	};
	struct pinfold_config config = { .size = sizeof(config), .watch = 99 };
	pinfold_domain *domain;
	size_t i;

	REFUSED(pinfold_domain_open(&config, &domain), EINVAL, "99");
	for (i = 0; i < sizeof(wrong) / sizeof(*wrong); i++) {
		setenv(wrong[i][0], wrong[i][1], 1);
		REFUSED(pinfold_domain_open(NULL, &domain), EINVAL, wrong[i][2]);
		unsetenv(wrong[i][0]);
	}

	setenv("PINFOLD_WATCH", "none", 1);
	config.watch = PINFOLD_WATCH_MANUAL;
	config.settings = "max_bytes = 64 MiB, MAX_REGIONS=1k";
	OK(pinfold_domain_open(&config, &domain));
	CHECK(watch_of(domain) == PINFOLD_WATCH_MANUAL && counter(domain, "max_bytes") == 64 << 20);
	OK(pinfold_domain_close(domain));
}

void check_bad_input(void)
{
	char *memory = map(NULL, 2 * PAGE);
	pinfold_domain *domain;
	struct books books;

	OK(pinfold_domain_open(NULL, &domain));
	books_add(&books, domain);
	nulls(domain, memory);
	requests(domain, &books, memory);
	sizes(domain);
	OK(pinfold_domain_close(domain));
	CHECK(!books.live);
	settings();
}
