/* A revocable lease beside a bare registration, on the first RDMA device. Prints rows for tools/bench. */
#include <infiniband/verbs.h>
#include <time.h>

#include "../tests/c/check.h"

#define ROUNDS 200
#define RIGHTS (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ)

static pinfold_domain *domain;
static struct ibv_pd *pd;

static double microseconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * 1e6 + now.tv_nsec / 1e3;
}

static double time_lease(char *memory, size_t len)
{
	double start = microseconds();
	struct pinfold_lease lease;

	OK(pinfold_acquire_revocable(domain, 0, memory, len, RIGHTS, &lease));
	pinfold_release(&lease);
	return microseconds() - start;
}

static double time_registration(char *memory, size_t len)
{
	double start = microseconds();
	struct ibv_mr *mr = ibv_reg_mr(pd, memory, len, RIGHTS);

	CHECK(mr && !ibv_dereg_mr(mr));
	return microseconds() - start;
}

/* The fastest round, since a busy host stretches the long ones most, and would flatter the lease. */
static double fastest(double (*time_one)(char *, size_t), char *memory, size_t len)
{
	double least = time_one(memory, len);

	for (int round = 1; round < ROUNDS; round++) {
		double time = time_one(memory, len);

		least = time < least ? time : least;
	}
	return least;
}

static void row(size_t kib, double target)
{
	size_t len = kib << 10;
	char *memory = memset(map(NULL, len), 1, len);
	double lease = fastest(time_lease, memory, len), registration = fastest(time_registration, memory, len);
	double ratio = lease / registration;

	printf("| revocable lease of %zu KiB, `%s` (emulated) | %.0f µs | %.0f µs, `ibv_reg_mr` | %.3f |", kib,
	       watch_of(domain) == PINFOLD_WATCH_MODULE ? "module" : "uffd", lease, registration, ratio);
	if (target)
		printf(" ≤ %.1f | %s |\n", target, ratio <= target ? "met" : "**missed**");
	else
		printf(" | |\n");
	munmap(memory, len);
}

int main(void)
{
	struct ibv_context *context;
	uint32_t has_windows;

	OK(pinfold_domain_open(NULL, &domain));
	OK(pinfold_domain_add_devices(domain, NULL, NULL));
	OK(pinfold_nic_verbs(domain, 0, &context, &pd));
	CHECK(!pinfold_nic_has_windows(domain, 0, &has_windows) && has_windows);
	row(4, 0);
	row(1 << 10, 0);
	row(16 << 10, 0.1);
	OK(pinfold_domain_close(domain));
	return 0;
}
