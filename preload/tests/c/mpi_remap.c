/*
 * Rank 0 sends a buffer to rank 1, round after round, and both replace its pages now and then.
 * Prints how many rounds delivered wrong bytes.
 *
 * usage: mpi_remap raw|libc     how the pages are replaced: past libc, or through it
 */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

#include "raw_mmap.h"

#define LEN (512 << 10)
#define ROUNDS 20
#define ROUNDS_PER_MAPPING 4

static void *libc_mmap(void *addr, size_t len)
{
	if (addr)
		munmap(addr, len);
	return mmap(addr, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (addr ? MAP_FIXED : 0), -1, 0);
}

int main(int argc, char **argv)
{
	static char expected[LEN];
	int rank, wrong = 0;
	char *buffer;

	if (argc != 2 || (strcmp(argv[1], "raw") && strcmp(argv[1], "libc"))) {
		fputs("usage: mpi_remap raw|libc\n", stderr);
		return 2;
	}
	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	buffer = libc_mmap(NULL, LEN);
	for (int round = 1; round <= ROUNDS; round++) {
		void *(*replace)(void *, size_t) = strcmp(argv[1], "raw") ? libc_mmap : raw_mmap_fixed;

		if (buffer == MAP_FAILED || (round % ROUNDS_PER_MAPPING == 0 && replace(buffer, LEN) != buffer))
			MPI_Abort(MPI_COMM_WORLD, 1);
		memset(rank == 0 ? buffer : expected, round, LEN);
		if (rank == 0) {
			MPI_Send(buffer, LEN, MPI_BYTE, 1, round, MPI_COMM_WORLD);
		} else if (rank == 1) {
			MPI_Recv(buffer, LEN, MPI_BYTE, 0, round, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
			wrong += memcmp(buffer, expected, LEN) != 0;
		}
	}
	if (rank == 1)
		printf("%d of %d rounds wrong\n", wrong, ROUNDS);
	return MPI_Finalize();
}
