/* Reliable connections, whose requests run as they are posted. A send must find its receive. */
#include <stdlib.h>

#include "double.h"

#define DEPTH 256

struct cq {
	struct ibv_cq ibv;
	struct ibv_wc entries[4096];
	unsigned int head, tail;
	int users;
};

struct qp {
	struct ibv_qp ibv;
	uint32_t peer;
	struct { uint64_t id; struct ibv_sge sge; } receives[DEPTH];
	unsigned int head, tail;
};

static struct qp *qps[MAX_OBJECTS];

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *user,
			     struct ibv_comp_channel *channel, int vector)
{
	struct cq *cq = calloc(1, sizeof(*cq));

	REQUIRE(depth > 0 && depth <= 4096);
	cq->ibv = (struct ibv_cq){ .context = context, .cqe = depth };
	return &cq->ibv;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	REQUIRE(((struct cq *)cq)->users == 0);
	free(cq);
	return 0;
}

static void complete(struct ibv_cq *ibv, struct ibv_wc wc)
{
	struct cq *cq = (struct cq *)ibv;

	REQUIRE(cq->tail - cq->head < (unsigned int)ibv->cqe);
	cq->entries[cq->tail++ % ibv->cqe] = wc;
}

static int poll_cq(struct ibv_cq *ibv, int room, struct ibv_wc *out)
{
	struct cq *cq = (struct cq *)ibv;
	int count = 0;
	LOCKED;

	while (count < room && cq->head != cq->tail)
		out[count++] = cq->entries[cq->head++ % ibv->cqe];
	return count;
}

static void count_user(struct ibv_qp *qp, int change)
{
	((struct pd *)qp->pd)->users += change;
	((struct cq *)qp->send_cq)->users += change;
	((struct cq *)qp->recv_cq)->users += change;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	static uint32_t number;
	struct qp *qp;
	LOCKED;

	if (attr->qp_type != IBV_QPT_RC || attr->cap.max_inline_data || attr->cap.max_recv_wr > DEPTH)
		return errno = EINVAL, NULL;
	REQUIRE(++number < MAX_OBJECTS);
	qp = qps[number] = calloc(1, sizeof(*qp));
	qp->ibv = (struct ibv_qp){
		.context = pd->context, .pd = pd, .qp_num = number,
		.send_cq = attr->send_cq, .recv_cq = attr->recv_cq,
	};
	count_user(&qp->ibv, 1);
	return &qp->ibv;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	LOCKED;

	count_user(qp, -1);
	qps[qp->qp_num] = NULL;
	free(qp);
	return 0;
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	LOCKED;

	REQUIRE(mask & IBV_QP_STATE && (attr->qp_state == qp->state + 1 || attr->qp_state == IBV_QPS_ERR));
	qp->state = attr->qp_state;
	if (qp->state == IBV_QPS_RTR) {
		bool infiniband = device_of(qp->context)->infiniband;

		REQUIRE(attr->ah_attr.is_global == !infiniband && (!infiniband || attr->ah_attr.dlid));
		REQUIRE(attr->dest_qp_num < MAX_OBJECTS);
		((struct qp *)qp)->peer = attr->dest_qp_num;
	}
	return 0;
}

static int post_recv(struct ibv_qp *ibv, struct ibv_recv_wr *wr, struct ibv_recv_wr **refused)
{
	struct qp *qp = (struct qp *)ibv;
	LOCKED;

	REQUIRE(ibv->state != IBV_QPS_RESET && !wr->next && qp->tail - qp->head < DEPTH);
	qp->receives[qp->tail % DEPTH].id = wr->wr_id;
	qp->receives[qp->tail++ % DEPTH].sge = wr->num_sge ? *wr->sg_list : (struct ibv_sge){};
	return 0;
}

/* Where a key leads, if it may be used so. An ODP region needs the capability for the operation. */
static char *reach(struct qp *qp, struct ibv_sge at, bool remote, unsigned int access, unsigned int operation)
{
	static char nothing;
	struct mr *mr = find_mr(qp->ibv.pd, at.lkey, remote, at.addr, at.length, access);

	if (!at.length)
		return &nothing;
	if (!mr || (mr->access & IBV_ACCESS_ON_DEMAND && !(device_of(qp->ibv.context)->rc & operation)))
		return NULL;
	return mr->mapping ? mr->mapping + mr->offset + (at.addr - mr->iova) : (char *)at.addr;
}

static enum ibv_wc_status run(struct qp *qp, struct ibv_send_wr *wr)
{
	bool read = wr->opcode == IBV_WR_RDMA_READ;
	bool send = wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM;
	bool immediate = wr->opcode == IBV_WR_SEND_WITH_IMM || wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	unsigned int operation = read ? IBV_ODP_SUPPORT_READ : send ? IBV_ODP_SUPPORT_SEND : IBV_ODP_SUPPORT_WRITE;
	struct ibv_sge here = wr->num_sge ? *wr->sg_list : (struct ibv_sge){};
	struct ibv_sge there = { wr->wr.rdma.remote_addr, here.length, wr->wr.rdma.rkey };
	char *far, *near = reach(qp, here, false, read ? IBV_ACCESS_LOCAL_WRITE : 0, operation);
	struct qp *peer = qps[qp->peer];

	if (!near)
		return IBV_WC_LOC_PROT_ERR;
	if (!peer || peer->peer != qp->ibv.qp_num)
		return IBV_WC_RETRY_EXC_ERR;
	REQUIRE(!(send || immediate) || peer->head != peer->tail);
	if (send) {
		there = peer->receives[peer->head % DEPTH].sge;
		REQUIRE(there.length >= here.length);
		far = reach(peer, there, false, IBV_ACCESS_LOCAL_WRITE, IBV_ODP_SUPPORT_RECV);
	} else {
		far = reach(peer, there, true, read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE, operation);
	}
	if (!far)
		return IBV_WC_REM_ACCESS_ERR;
	memmove(read ? near : far, read ? far : near, here.length);
	if (send || immediate)
		complete(peer->ibv.recv_cq, (struct ibv_wc){
			.wr_id = peer->receives[peer->head++ % DEPTH].id, .byte_len = here.length,
			.qp_num = qp->peer, .imm_data = wr->imm_data, .wc_flags = immediate ? IBV_WC_WITH_IMM : 0,
		});
	return IBV_WC_SUCCESS;
}

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **refused)
{
	LOCKED;

	REQUIRE(qp->state >= IBV_QPS_RTS);
	for (; wr; wr = wr->next) {
		struct ibv_wc wc = { .wr_id = wr->wr_id, .qp_num = qp->qp_num };

		REQUIRE(!(wr->send_flags & IBV_SEND_INLINE) && wr->num_sge <= 1);
		wc.status = qp->state == IBV_QPS_ERR ? IBV_WC_WR_FLUSH_ERR : run((struct qp *)qp, wr);
		if (wc.status)
			qp->state = IBV_QPS_ERR;
		if (wc.status || wr->send_flags & IBV_SEND_SIGNALED)
			complete(qp->send_cq, wc);
	}
	return 0;
}

const struct ibv_context_ops queue_ops = { .poll_cq = poll_cq, .post_send = post_send, .post_recv = post_recv };

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	return errno = EOPNOTSUPP, NULL;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
	misuse(__func__, "a handle, and none can be made");
}

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
	return status ? "an error of the double" : "success";
}
