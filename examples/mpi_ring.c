/*
 * Under MPI, each rank puts to the next and gets the bytes back, for three rounds, and compares
 * them all. It fails unless only the first round registers, and large transfers go zero-copy over
 * every NIC.
 *
 *     mpicc mpi_ring.c $(pkg-config --cflags --libs pinfold) -o mpi_ring
 *     mpirun -n 4 ./mpi_ring mlx5_0,mlx5_1
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <mpi.h>
#include <pinfold.h>

#define LARGEST ((1 << 20) + 3)

static const size_t sizes[] = { 1, 4097, 100001, LARGEST };
static int rank, size;

static void require(int holds, const char *complaint)
{
	if (!holds) {
		fprintf(stderr, "rank %d: %s\n", rank, complaint);
		MPI_Abort(MPI_COMM_WORLD, 1);
	}
}

static void check(int code)
{
	require(code == 0, pinfold_last_error());
}

static int all_gather(void *comm, const void *mine, void *all, size_t len)
{
	return MPI_Allgather(mine, len, MPI_BYTE, all, len, MPI_BYTE, *(MPI_Comm *)comm);
}

static void fill(unsigned char *bytes, size_t len, uint32_t seed)
{
	for (size_t i = 0; i < len; i++)
		bytes[i] = (seed = seed * 1664525 + 1013904223) >> 24;
}

int main(int argc, char **argv)
{
	unsigned char *out = malloc(LARGEST), *in = malloc(LARGEST);
	uint64_t first = 0, registrations, large = 0, bytes;
	struct pinfold_location next = { .offset = 1 };
	MPI_Comm world = MPI_COMM_WORLD;
	struct pinfold_memory_kind *kind;
	struct pinfold_domain *domain;
	struct pinfold_team *team;
	pinfold_segment segment;
	uint32_t ep, nics;
	void *base;
	size_t len;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(world, &rank);
	MPI_Comm_size(world, &size);
	require(size > 1, "start at least two ranks");
	require(out && in, "out of memory");

	check(pinfold_domain_open(NULL, &domain));
	check(pinfold_domain_add_devices(domain, argc > 1 ? argv[1] : "all", NULL));
	check(pinfold_domain_nic_count(domain, &nics));
	check(pinfold_team_create(domain, rank, size, NULL, &team));
	check(pinfold_endpoint_create(team, NULL, 0, &ep));
	check(pinfold_memory_kind_create(domain, "host", &kind));
	check(pinfold_attach(team, ep, kind, 1 + LARGEST, all_gather, &world, &segment));
	check(pinfold_segment_query(segment, &base, &len));

	next.rank = (rank + 1) % size;
	for (int round = 0; round < 3; round++) {
		for (size_t i = 0; i < sizeof(sizes) / sizeof(*sizes); i++) {
			uint32_t seed = (round * 10 + i) * size;

			len = sizes[i];
			fill(out, len, seed + rank);
			check(pinfold_put(team, ep, next, out, len, NULL));
			check(pinfold_get(team, ep, next, in, len, NULL));
			require(!memcmp(in, out, len), "a get differs from the put before it");
			MPI_Barrier(world);
			fill(in, len, seed + (rank + size - 1) % size);
			require(!memcmp((char *)base + 1, in, len), "the segment differs from what was put");
			MPI_Barrier(world);
			large += len > 100000 ? 2 * len : 0;
		}
		check(pinfold_stat(domain, "registrations", &registrations));
		first = round == 0 ? registrations : first;
	}

	printf("rank %d: %" PRIu64 " registrations in round 1, %" PRIu64 " later; zero-copy bytes:",
	       rank, first, registrations - first);
	for (uint32_t nic = 0; nic < nics; nic++) {
		char name[40];

		snprintf(name, sizeof(name), "nic%u.zero_copy_bytes", nic);
		check(pinfold_team_stat(team, name, &bytes));
		printf(" %" PRIu64, bytes);
		require(bytes > 0, "a NIC carried nothing");
	}
	printf("\n");
	check(pinfold_team_stat(team, "zero_copy_bytes", &bytes));
	require(bytes >= large, "large transfers were copied");
	require(registrations == first, "later rounds registered: see `pinfold doctor` for the watch");

	check(pinfold_segment_destroy(segment));
	check(pinfold_team_destroy(team));
	pinfold_memory_kind_destroy(kind);
	check(pinfold_domain_close(domain));
	free(out);
	free(in);
	return MPI_Finalize();
}
