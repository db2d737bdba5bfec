/*
 * The all-gather through PMIx, from C. With -DWITH_MPI, the argument orders the calls:
 * I and F start and finish MPI, j and c join and close, g gathers, and m compares that with MPI.
 */
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <pinfold.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif

#define CHECK(fact) do { if (!(fact)) { \
	fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #fact, pinfold_last_error()); exit(1); } } while (0)

int main(int argc, char **argv)
{
	uint32_t rank = 0, size = 0, round = 0, mine, all[16];
	struct pinfold_pmix *pmix = NULL;

	CHECK(argc == 2);
	CHECK(pinfold_pmix_join(NULL, &rank, &size) == -EINVAL);
	CHECK(pinfold_pmix_all_gather(NULL, NULL, NULL, 0) == -EINVAL);
	CHECK(pinfold_pmix_set_timeout(NULL, 1) == -EINVAL);
	pinfold_pmix_close(NULL);
	for (const char *step = argv[1]; *step; step++) {
		switch (*step) {
		case 'j':
			CHECK(!pinfold_pmix_join(&pmix, &rank, &size) && size <= 16);
			CHECK(!pinfold_pmix_set_timeout(pmix, 120000));
			break;
		case 'g':
			mine = 100 * ++round + rank;
			CHECK(pinfold_pmix_all_gather(pmix, &mine, NULL, sizeof(mine)) == -EINVAL);
			CHECK(!pinfold_pmix_all_gather(pmix, &mine, all, sizeof(mine)));
			for (uint32_t peer = 0; peer < size; peer++)
				CHECK(all[peer] == 100 * round + peer);
			CHECK(!pinfold_pmix_all_gather(pmix, NULL, NULL, 0));
			break;
		case 'c':
			pinfold_pmix_close(pmix);
			break;
#ifdef WITH_MPI
		case 'I':
			MPI_Init(NULL, NULL);
			break;
		case 'm': {
			uint32_t theirs[16];

			MPI_Allgather(&mine, 1, MPI_UINT32_T, theirs, 1, MPI_UINT32_T, MPI_COMM_WORLD);
			CHECK(!memcmp(all, theirs, size * sizeof(mine)));
			break;
		}
		case 'F':
			MPI_Finalize();
			break;
#endif
		default:
			CHECK(!"a known step");
		}
	}
	printf("rank %u of %u passed\n", rank, size);
	return 0;
}
