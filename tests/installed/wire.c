#include "wire.h"

#include <unistd.h>

#include "check.h"

#define PORT 1
#define GID_INDEX 1

struct wire {
	struct ibv_qp *qp;
};

struct wire *wire_open(struct ibv_pd *pd)
{
	struct ibv_cq *cq = ibv_create_cq(pd->context, 2, NULL, NULL, 0);
	struct ibv_qp_init_attr sizes = { .send_cq = cq, .recv_cq = cq, .cap = { 1, 1, 1, 1, 0 },
					  .qp_type = IBV_QPT_RC, .sq_sig_all = 1 };
	struct wire *wire = malloc(sizeof(*wire));

	TRUE(wire && cq && (wire->qp = ibv_create_qp(pd, &sizes)));
	return wire;
}

uint32_t wire_number(const struct wire *wire)
{
	return wire->qp->qp_num;
}

void wire_connect(struct wire *wire, uint32_t number)
{
	static const int fields[] = {
		[IBV_QPS_INIT] = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
				IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER,
		[IBV_QPS_RTS] = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
				IBV_QP_MAX_QP_RD_ATOMIC,
	};
	struct ibv_port_attr port;
	struct ibv_qp_attr to = {
		.dest_qp_num = number, .port_num = PORT, .qp_access_flags = IBV_ACCESS_REMOTE_READ,
		.max_rd_atomic = 1, .max_dest_rd_atomic = 1,
		.timeout = 18, .retry_cnt = 7, .min_rnr_timer = 12, .rnr_retry = 7,
		.ah_attr = { .grh = { .sgid_index = GID_INDEX, .hop_limit = 1 }, .is_global = 1, .port_num = PORT },
	};

	OK(ibv_query_port(wire->qp->context, PORT, &port));
	OK(ibv_query_gid(wire->qp->context, PORT, GID_INDEX, &to.ah_attr.grh.dgid));
	to.path_mtu = port.active_mtu;
	for (to.qp_state = IBV_QPS_INIT; to.qp_state <= IBV_QPS_RTS; to.qp_state++)
		OK(ibv_modify_qp(wire->qp, &to, IBV_QP_STATE | fields[to.qp_state]));
}

void wire_close(struct wire *wire)
{
	struct ibv_cq *cq = wire->qp->send_cq;

	OK(ibv_destroy_qp(wire->qp));
	OK(ibv_destroy_cq(cq));
	free(wire);
}

static void complete(struct wire *wire)
{
	struct ibv_wc done;

	for (int naps = 0; ibv_poll_cq(wire->qp->send_cq, 1, &done) != 1; naps++) {
		TRUE(naps < 60000);
		usleep(500);
	}
	EQUAL(done.status, IBV_WC_SUCCESS);
}

static void run(struct wire *wire, struct ibv_send_wr request, struct ibv_sge local)
{
	struct ibv_send_wr *refused;

	request.sg_list = &local;
	request.num_sge = 1;
	OK(ibv_post_send(wire->qp, &request, &refused));
	complete(wire);
}

void wire_exchange(struct wire *wire, const void *out, uint32_t out_key, void *in, uint32_t in_key, size_t len)
{
	struct ibv_sge landing = { (uintptr_t)in, len, in_key };
	struct ibv_recv_wr *refused, receive = { .sg_list = &landing, .num_sge = 1 };

	OK(ibv_post_recv(wire->qp, &receive, &refused));
	run(wire, (struct ibv_send_wr){ .opcode = IBV_WR_SEND }, (struct ibv_sge){ (uintptr_t)out, len, out_key });
	complete(wire);
}

void wire_read(struct wire *wire, const void *addr, uint32_t rkey, void *seen, size_t len)
{
	struct ibv_mr *mr = ibv_reg_mr(wire->qp->pd, seen, len, IBV_ACCESS_LOCAL_WRITE);

	TRUE(mr);
	run(wire, (struct ibv_send_wr){ .opcode = IBV_WR_RDMA_READ, .wr.rdma = { (uintptr_t)addr, rkey } },
	    (struct ibv_sge){ (uintptr_t)seen, len, mr->lkey });
	OK(ibv_dereg_mr(mr));
}
