/*
 * A verbs program that keeps its own protection domain and queue pair, and takes its keys from
 * pinfold in place of ibv_reg_mr. The queue pair is connected to itself, so one process is enough.
 *
 *   cc own_queue_pair.c $(pkg-config --cflags --libs pinfold libibverbs)
 *   ./a.out DEVICE GID_INDEX          such as: rxe0 1
 */
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <pinfold.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define LEN (64 << 10)
#define PORT 1

static void die(const char *why)
{
	fprintf(stderr, "%s\n", why);
	exit(1);
}

static void check(int result)
{
	if (result < 0)
		die(pinfold_last_error());
}

static struct ibv_context *open_device(const char *name);
static struct ibv_qp *connect_to_itself(struct ibv_pd *pd, struct ibv_cq *cq, int gid_index);
static void send_and_receive(struct ibv_qp *qp, struct ibv_sge from, struct ibv_sge to);

/* A lease is held from before the work is posted until it has completed. */
static void transfer(pinfold_domain *domain, uint32_t nic, struct ibv_qp *qp, const char *from, char *to)
{
	struct pinfold_lease source, target;

	check(pinfold_acquire(domain, nic, from, LEN, 0, &source));
	check(pinfold_acquire(domain, nic, to, LEN, PINFOLD_LOCAL_WRITE, &target));
	send_and_receive(qp, (struct ibv_sge){ (uintptr_t)from, LEN, source.keys.lkey },
			 (struct ibv_sge){ (uintptr_t)to, LEN, target.keys.lkey });
	pinfold_release(&source);
	pinfold_release(&target);
}

static char *map(char *at)
{
	at = mmap(at, LEN, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | (at ? MAP_FIXED : 0), -1, 0);
	if (at == MAP_FAILED)
		die("cannot map a buffer");
	return at;
}

int main(int argc, char **argv)
{
	char *from = map(NULL), *to = map(NULL);
	struct ibv_context *context;
	pinfold_domain *domain;
	uint64_t hits, misses;
	struct ibv_pd *pd;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	uint32_t nic;

	if (argc != 3)
		die("usage: own_queue_pair DEVICE GID_INDEX");
	context = open_device(argv[1]);
	pd = ibv_alloc_pd(context);
	cq = ibv_create_cq(context, 2, NULL, NULL, 0);
	if (!pd || !cq)
		die("cannot make a protection domain and a completion queue");
	qp = connect_to_itself(pd, cq, atoi(argv[2]));

	check(pinfold_domain_open(NULL, &domain));
	check(pinfold_domain_add_pd(domain, pd, &nic));
	for (int round = 1; round <= 10; round++) {
		/* New pages at the old address. The old key would go on sending round 5. */
		if (round == 6)
			map(from);
		memset(from, round, LEN);
		transfer(domain, nic, qp, from, to);
		if (memcmp(from, to, LEN))
			die("other bytes arrived");
	}
	check(pinfold_stat(domain, "hits", &hits));
	check(pinfold_stat(domain, "misses", &misses));
	printf("%" PRIu64 " hits, %" PRIu64 " misses\n", hits, misses);

	/* The domain's registrations are on the PD, so the domain goes first. */
	check(pinfold_domain_close(domain));
	if (ibv_destroy_qp(qp) || ibv_destroy_cq(cq) || ibv_dealloc_pd(pd) || ibv_close_device(context))
		die("cannot close the device");
	return 0;
}

/* The rest is plain verbs. */

static struct ibv_context *open_device(const char *name)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context = NULL;

	for (int at = 0; devices && devices[at]; at++)
		if (!strcmp(ibv_get_device_name(devices[at]), name))
			context = ibv_open_device(devices[at]);
	if (!context)
		die("cannot open that device: ibv_devices lists them");
	ibv_free_device_list(devices);
	return context;
}

static struct ibv_qp *connect_to_itself(struct ibv_pd *pd, struct ibv_cq *cq, int gid_index)
{
	static const int fields[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
				IBV_QP_MAX_QP_RD_ATOMIC,
	};
	struct ibv_qp_init_attr init = {
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .sq_sig_all = 1,
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
	};
	struct ibv_qp_attr attr = {
		.port_num = PORT, .timeout = 18, .retry_cnt = 7, .min_rnr_timer = 12, .rnr_retry = 7,
		.ah_attr = { .grh = { .sgid_index = gid_index, .hop_limit = 1 }, .is_global = 1, .port_num = PORT },
	};
	struct ibv_qp *qp = ibv_create_qp(pd, &init);
	struct ibv_port_attr port;

	if (!qp || ibv_query_port(pd->context, PORT, &port) ||
	    ibv_query_gid(pd->context, PORT, gid_index, &attr.ah_attr.grh.dgid))
		die("cannot make a queue pair with that GID: ibv_devinfo -v lists them");
	attr.dest_qp_num = qp->qp_num;
	attr.path_mtu = port.active_mtu;
	attr.ah_attr.dlid = port.lid;
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		if (ibv_modify_qp(qp, &attr, IBV_QP_STATE | fields[attr.qp_state]))
			die("cannot connect the queue pair with that GID: ibv_devinfo -v lists them");
	return qp;
}

static void send_and_receive(struct ibv_qp *qp, struct ibv_sge from, struct ibv_sge to)
{
	struct ibv_send_wr send = { .sg_list = &from, .num_sge = 1, .opcode = IBV_WR_SEND }, *bad_send;
	struct ibv_recv_wr receive = { .sg_list = &to, .num_sge = 1 }, *bad_receive;
	struct ibv_wc done;

	if (ibv_post_recv(qp, &receive, &bad_receive) || ibv_post_send(qp, &send, &bad_send))
		die("cannot post the work");
	for (int left = 2, polled; left; left -= polled) {
		polled = ibv_poll_cq(qp->send_cq, 1, &done);
		if (polled < 0)
			die("cannot poll the completion queue");
		if (polled && done.status != IBV_WC_SUCCESS)
			die(ibv_wc_status_str(done.status));
	}
}
