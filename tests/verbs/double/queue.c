/*
 * Reliable connections, on which a send must find its receive, and datagrams. Requests run as they
 * are posted, unless the double is paused. As on a NIC, keys are looked up when a request runs.
 */
#include <stdlib.h>
#include <unistd.h>

#include "double.h"

#define DEPTH 256

struct cq {
	struct ibv_cq ibv;
	struct ibv_wc entries[4096];
	/* The payload that an entry carries, and where polling is to copy it. */
	struct scatter { void *to; size_t len; char bytes[32]; } scatters[4096];
	unsigned int head, tail;
	int users, unacknowledged;
	enum { UNARMED, ARMED_FOR_SOLICITED, ARMED } armed;
};

/* A pipe, through which go the addresses of the queues that have made an event. */
struct channel {
	struct ibv_comp_channel ibv;
	int write_end;
};

struct qp {
	struct ibv_qp ibv;
	uint32_t peer;
	struct { uint64_t id; struct ibv_sge sge; } receives[DEPTH];
	unsigned int head, tail;
	struct request { struct ibv_send_wr wr; struct ibv_sge sge; } in_flight[DEPTH];
	unsigned int in_flight_count;
	struct ibv_qp_cap sizes;
	uint16_t pkey;
	bool scatters;
	/* A write from the peer that has been acknowledged, and has not landed. */
	struct { struct ibv_sge at; void *bytes; } posted;
};

static struct qp *qps[MAX_OBJECTS];
static bool paused;

static void run_in_flight(struct qp *qp);
static void land_posted_write(struct qp *qp);

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *user,
			     struct ibv_comp_channel *channel, int vector)
{
	struct cq *cq = calloc(1, sizeof(*cq));

	REQUIRE(depth > 0 && depth <= 4096);
	cq->ibv = (struct ibv_cq){ .context = context, .channel = channel, .cqe = depth };
	if (channel)
		__atomic_add_fetch(&channel->refcnt, 1, __ATOMIC_SEQ_CST);
	return &cq->ibv;
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	struct channel *channel = calloc(1, sizeof(*channel));
	int ends[2];

	REQUIRE(!pipe(ends));
	*channel = (struct channel){ { .context = context, .fd = ends[0] }, ends[1] };
	return &channel->ibv;
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	REQUIRE(!channel->refcnt);
	close(channel->fd);
	close(((struct channel *)channel)->write_end);
	free(channel);
	return 0;
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **user)
{
	if (read(channel->fd, cq, sizeof(*cq)) != sizeof(*cq))
		return -1;
	((struct cq *)*cq)->unacknowledged++;
	return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int count)
{
	((struct cq *)cq)->unacknowledged -= count;
}

/* Only a completion that comes later makes the event. */
static int req_notify_cq(struct ibv_cq *ibv, int solicited_only)
{
	struct cq *cq = (struct cq *)ibv;
	LOCKED;

	if (cq->armed != ARMED)
		cq->armed = solicited_only ? ARMED_FOR_SOLICITED : ARMED;
	return 0;
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	REQUIRE(((struct cq *)cq)->users == 0 && ((struct cq *)cq)->unacknowledged == 0);
	if (cq->channel)
		__atomic_sub_fetch(&cq->channel->refcnt, 1, __ATOMIC_SEQ_CST);
	free(cq);
	return 0;
}

static void complete(struct ibv_cq *ibv, struct ibv_wc wc, bool solicited)
{
	struct cq *cq = (struct cq *)ibv;

	REQUIRE(cq->tail - cq->head < (unsigned int)ibv->cqe);
	cq->entries[cq->tail++ % ibv->cqe] = wc;
	if (cq->armed == ARMED || (cq->armed && (solicited || wc.status))) {
		cq->armed = UNARMED;
		REQUIRE(write(((struct channel *)ibv->channel)->write_end, &ibv, sizeof(ibv)) > 0);
	}
}

static int poll_cq(struct ibv_cq *ibv, int room, struct ibv_wc *out)
{
	struct cq *cq = (struct cq *)ibv;
	int count = 0;
	LOCKED;

	while (count < room && cq->head != cq->tail) {
		struct scatter *scatter = &cq->scatters[cq->head % ibv->cqe];

		if (scatter->len)
			memcpy(scatter->to, scatter->bytes, scatter->len);
		scatter->len = 0;
		out[count++] = cq->entries[cq->head++ % ibv->cqe];
	}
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

	if (attr->qp_type != IBV_QPT_UD && (attr->qp_type != IBV_QPT_RC || device_of(pd->context)->efa))
		return errno = EOPNOTSUPP, NULL;
	if (attr->cap.max_inline_data || attr->cap.max_send_wr > DEPTH || attr->cap.max_recv_wr > DEPTH)
		return errno = EINVAL, NULL;
	REQUIRE(++number < MAX_OBJECTS);
	qp = qps[number] = calloc(1, sizeof(*qp));
	qp->ibv = (struct ibv_qp){
		.context = pd->context, .pd = pd, .qp_num = number, .qp_type = attr->qp_type,
		.send_cq = attr->send_cq, .recv_cq = attr->recv_cq,
	};
	qp->sizes = attr->cap;
	qp->scatters = device_of(pd->context)->mlx5 && strcmp(getenv("MLX5_SCATTER_TO_CQE") ?: "", "0");
	count_user(&qp->ibv, 1);
	return &qp->ibv;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	LOCKED;

	counters.in_flight -= ((struct qp *)qp)->in_flight_count;
	land_posted_write((struct qp *)qp);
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
	if (mask & IBV_QP_PKEY_INDEX) {
		__be16 pkey;

		ibv_query_pkey(qp->context, 1, attr->pkey_index, &pkey);
		counters.pkey = ((struct qp *)qp)->pkey = be16toh(pkey);
	}
	if (qp->state == IBV_QPS_ERR)
		run_in_flight((struct qp *)qp);
	if (qp->state == IBV_QPS_RTR && qp->qp_type == IBV_QPT_RC) {
		bool infiniband = device_of(qp->context)->infiniband;

		REQUIRE(attr->ah_attr.is_global == !infiniband && (!infiniband || attr->ah_attr.dlid));
		REQUIRE(attr->dest_qp_num < MAX_OBJECTS);
		((struct qp *)qp)->peer = attr->dest_qp_num;
		counters.traffic_class = attr->ah_attr.grh.traffic_class;
		counters.service_level = attr->ah_attr.sl;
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

/* The region that a key names, if it may be used so. An ODP one needs the capability for the operation. */
static struct mr *look_up(struct qp *qp, struct ibv_sge at, bool remote, unsigned int access, unsigned int operation)
{
	struct device *device = device_of(qp->ibv.context);
	unsigned long pageable = qp->ibv.qp_type == IBV_QPT_UD ? device->ud : device->rc;
	struct mr *mr = find_mr(qp->ibv.pd, at.lkey, remote, at.addr, at.length, access);

	return mr && (!(mr->access & IBV_ACCESS_ON_DEMAND) || pageable & operation) ? mr : NULL;
}

static void complete_receive(struct qp *qp, struct qp *sender, struct ibv_send_wr *wr, uint32_t len, bool immediate)
{
	complete(qp->ibv.recv_cq, (struct ibv_wc){
		.wr_id = qp->receives[qp->head++ % DEPTH].id, .byte_len = len, .qp_num = qp->ibv.qp_num,
		.src_qp = sender->ibv.qp_num, .imm_data = wr->imm_data, .wc_flags = immediate ? IBV_WC_WITH_IMM : 0,
	}, wr->send_flags & IBV_SEND_SOLICITED);
}

static bool share_a_partition(const struct qp *a, const struct qp *b)
{
	return !((a->pkey ^ b->pkey) & 0x7fff) && (a->pkey | b->pkey) & 0x8000;
}

static void land_posted_write(struct qp *qp)
{
	struct ibv_sge at = qp->posted.at;
	struct mr *mr;

	if (!qp->posted.bytes)
		return;
	mr = find_mr(qp->ibv.pd, at.lkey, true, at.addr, at.length, IBV_ACCESS_REMOTE_WRITE);
	move_own_bytes(qp->posted.bytes, at.length, TO_WIRE);
	if (mr)
		move_bytes(mr, at.addr, at.length, FROM_WIRE);
	free(qp->posted.bytes);
	qp->posted.bytes = NULL;
}

/* Puts the wire's bytes in the next completion of a receive, if mlx5 would. No key is looked at. */
static bool scatter(struct qp *qp, uint64_t addr, size_t len)
{
	struct cq *cq = (struct cq *)qp->ibv.recv_cq;
	struct scatter *next = &cq->scatters[cq->tail % cq->ibv.cqe];

	if (!qp->scatters || len > sizeof(next->bytes))
		return false;
	*next = (struct scatter){ (void *)addr, len };
	move_own_bytes(next->bytes, len, FROM_WIRE);
	return true;
}

static enum ibv_wc_status run_connected(struct qp *qp, struct ibv_send_wr *wr, struct ibv_sge here)
{
	bool read = wr->opcode == IBV_WR_RDMA_READ;
	bool send = wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM;
	bool immediate = wr->opcode == IBV_WR_SEND_WITH_IMM || wr->opcode == IBV_WR_RDMA_WRITE_WITH_IMM;
	unsigned int operation = read ? IBV_ODP_SUPPORT_READ : send ? IBV_ODP_SUPPORT_SEND : IBV_ODP_SUPPORT_WRITE;
	struct ibv_sge there = { wr->wr.rdma.remote_addr, here.length, wr->wr.rdma.rkey };
	struct mr *far, *near = look_up(qp, here, false, read ? IBV_ACCESS_LOCAL_WRITE : 0, operation);
	struct qp *peer = qps[qp->peer];
	uint32_t len = here.length;

	if (peer)
		land_posted_write(peer);
	if (len && (!near || (!read && !move_bytes(near, here.addr, len, TO_WIRE))))
		return IBV_WC_LOC_PROT_ERR;
	if (!peer || peer->peer != qp->ibv.qp_num || !share_a_partition(qp, peer))
		return IBV_WC_RETRY_EXC_ERR;
	REQUIRE(!(send || immediate) || peer->head != peer->tail);
	if (send) {
		there = peer->receives[peer->head % DEPTH].sge;
		REQUIRE(there.length >= len);
		far = look_up(peer, there, false, IBV_ACCESS_LOCAL_WRITE, IBV_ODP_SUPPORT_RECV);
	} else {
		far = look_up(peer, there, true, read ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_REMOTE_WRITE, operation);
	}
	/* One protection domain stands for one host, where the completion follows the write over PCIe. */
	if (len && far && wr->opcode == IBV_WR_RDMA_WRITE && device_of(peer->ibv.context)->mlx5 &&
	    peer->ibv.pd != qp->ibv.pd) {
		peer->posted = (typeof(peer->posted)){ there, malloc(len) };
		move_own_bytes(peer->posted.bytes, len, FROM_WIRE);
		return IBV_WC_SUCCESS;
	}
	if (len && !(send && scatter(peer, there.addr, len)) &&
	    (!far || !move_bytes(far, there.addr, len, read ? TO_WIRE : FROM_WIRE)))
		return IBV_WC_REM_ACCESS_ERR;
	if (len && read && !move_bytes(near, here.addr, len, FROM_WIRE))
		return IBV_WC_LOC_PROT_ERR;
	if (send || immediate)
		complete_receive(peer, qp, wr, len, immediate);
	return IBV_WC_SUCCESS;
}

/* One that finds no receive is lost. The payload lands behind room for a global route header. */
static enum ibv_wc_status run_datagram(struct qp *qp, struct ibv_send_wr *wr, struct ibv_sge here)
{
	struct mr *far, *near = look_up(qp, here, false, 0, IBV_ODP_SUPPORT_SEND);
	uint32_t len = here.length, header = sizeof(struct ibv_grh);
	struct ibv_sge there;
	struct qp *peer;

	REQUIRE((wr->opcode == IBV_WR_SEND || wr->opcode == IBV_WR_SEND_WITH_IMM) && wr->wr.ud.remote_qpn < MAX_OBJECTS);
	if (len && (!near || !move_bytes(near, here.addr, len, TO_WIRE)))
		return IBV_WC_LOC_PROT_ERR;
	peer = qps[wr->wr.ud.remote_qpn];
	if (!peer || peer->ibv.qp_type != IBV_QPT_UD || peer->head == peer->tail || !share_a_partition(qp, peer))
		return IBV_WC_SUCCESS;
	there = peer->receives[peer->head % DEPTH].sge;
	far = look_up(peer, there, false, IBV_ACCESS_LOCAL_WRITE, IBV_ODP_SUPPORT_RECV);
	REQUIRE(far && there.length >= header + len && move_bytes(far, there.addr + header, len, FROM_WIRE));
	complete_receive(peer, qp, wr, header + len, wr->opcode == IBV_WR_SEND_WITH_IMM);
	return IBV_WC_SUCCESS;
}

/* Runs a pair's requests in order, or flushes them once it has failed. */
static void run_in_flight(struct qp *qp)
{
	for (struct request *next = qp->in_flight; next < qp->in_flight + qp->in_flight_count; next++) {
		struct ibv_wc wc = { .wr_id = next->wr.wr_id, .qp_num = qp->ibv.qp_num };

		if (qp->ibv.state == IBV_QPS_ERR)
			wc.status = IBV_WC_WR_FLUSH_ERR;
		else if (next->wr.opcode == IBV_WR_BIND_MW)
			wc.status = run_bind(&qp->ibv, &next->wr);
		else if (qp->ibv.qp_type == IBV_QPT_UD)
			wc.status = run_datagram(qp, &next->wr, next->sge);
		else
			wc.status = run_connected(qp, &next->wr, next->sge);
		if (wc.status)
			qp->ibv.state = IBV_QPS_ERR;
		if (wc.status || next->wr.send_flags & IBV_SEND_SIGNALED)
			complete(qp->ibv.send_cq, wc, false);
	}
	counters.in_flight -= qp->in_flight_count;
	qp->in_flight_count = 0;
}

static int post_send(struct ibv_qp *ibv, struct ibv_send_wr *wr, struct ibv_send_wr **refused)
{
	struct qp *qp = (struct qp *)ibv;
	LOCKED;

	REQUIRE(ibv->state >= IBV_QPS_RTS);
	for (; wr; wr = wr->next) {
		REQUIRE(!(wr->send_flags & IBV_SEND_INLINE) && wr->num_sge <= 1);
		if (qp->in_flight_count == qp->sizes.max_send_wr) {
			*refused = wr;
			return ENOMEM;
		}
		qp->in_flight[qp->in_flight_count++] = (struct request){ *wr, wr->num_sge ? *wr->sg_list : (struct ibv_sge){} };
		counters.in_flight++;
		if (!paused || ibv->state == IBV_QPS_ERR)
			run_in_flight(qp);
	}
	return 0;
}

/* While paused, posted requests stay in flight. They run when the pause ends. */
void verbs_double_pause(bool on)
{
	LOCKED;

	paused = on;
	for (int number = 0; !paused && number < MAX_OBJECTS; number++)
		if (qps[number])
			run_in_flight(qps[number]);
}

const struct ibv_context_ops queue_ops = {
	.poll_cq = poll_cq, .post_send = post_send, .post_recv = post_recv, .req_notify_cq = req_notify_cq,
	.alloc_mw = alloc_mw, .bind_mw = bind_mw, .dealloc_mw = dealloc_mw,
};

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	struct ibv_ah *ah = malloc(sizeof(*ah));
	LOCKED;

	REQUIRE(attr->is_global == !device_of(pd->context)->infiniband);
	counters.route_traffic_class = attr->grh.traffic_class;
	counters.route_service_level = attr->sl;
	*ah = (struct ibv_ah){ .context = pd->context, .pd = pd };
	((struct pd *)pd)->users++;
	return ah;
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
	LOCKED;

	((struct pd *)ah->pd)->users--;
	free(ah);
	return 0;
}

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
	return status ? "an error of the double" : "success";
}
