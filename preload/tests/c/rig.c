#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "raw_mmap.h"
#include "rig.h"

void fail(const char *file, int line, const char *condition)
{
	fprintf(stderr, "%s:%d: %s is false (errno: %m)\n", file, line, condition);
	_exit(1);
}

struct ibv_context *open_first_device(void)
{
	int count;
	struct ibv_device **devices = ibv_get_device_list(&count);
	struct ibv_context *context;

	CHECK(devices && count > 0 && (context = ibv_open_device(devices[0])));
	ibv_free_device_list(devices);
	return context;
}

struct rig rig_open(void)
{
	struct rig rig = { .context = open_first_device() };

	CHECK(rig.pd = ibv_alloc_pd(rig.context));
	return rig;
}

void rig_disconnect(struct rig *rig)
{
	CHECK(!rig->qp || (!ibv_destroy_qp(rig->qp) && !ibv_destroy_cq(rig->cq)));
	rig->qp = NULL;
}

void rig_close(struct rig *rig)
{
	rig_disconnect(rig);
	CHECK(!ibv_dealloc_pd(rig->pd) && !ibv_close_device(rig->context));
}

static void rig_connect(struct rig *rig)
{
	struct ibv_qp_init_attr init = { .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1 } };
	struct ibv_qp_attr attr = {
		.qp_access_flags = REMOTE, .port_num = 1, .path_mtu = IBV_MTU_4096,
		.timeout = 20, .retry_cnt = 7, .ah_attr = { .is_global = 1, .port_num = 1, .grh.hop_limit = 1 },
	};
	struct ibv_global_route *route = &attr.ah_attr.grh;

	CHECK(init.send_cq = init.recv_cq = rig->cq = ibv_create_cq(rig->context, 4, NULL, NULL, 0));
	CHECK(rig->qp = ibv_create_qp(rig->pd, &init));
	/* Soft-RoCE's IPv4 address is its second GID. */
	route->sgid_index = !ibv_query_gid(rig->context, 1, 1, &route->dgid);
	CHECK(!ibv_query_gid(rig->context, 1, route->sgid_index, &route->dgid));
	attr.dest_qp_num = rig->qp->qp_num;
	attr.qp_state = IBV_QPS_INIT;
	CHECK(!ibv_modify_qp(rig->qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	CHECK(!ibv_modify_qp(rig->qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			     IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	CHECK(!ibv_modify_qp(rig->qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			     IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

char *map(size_t len)
{
	char *memory = mmap(NULL, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	CHECK(memory != MAP_FAILED);
	return memory;
}

void remap(void *addr, size_t len)
{
	CHECK(raw_mmap_fixed(addr, len) == addr);
}

bool write_through(struct rig *rig, const struct ibv_mr *source, uint64_t to, uint32_t rkey, size_t len)
{
	static _Atomic unsigned int writes;
	struct ibv_sge piece = { (uintptr_t)source->addr, len, source->lkey };
	struct ibv_send_wr *refused, request = {
		.sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .send_flags = IBV_SEND_SIGNALED,
		.wr.rdma = { to, rkey },
	};
	struct ibv_wc completion;
	int count;

	if (!rig->qp)
		rig_connect(rig);
	memset(source->addr, writes++ % 255 + 1, len);
	CHECK(!ibv_post_send(rig->qp, &request, &refused));
	while (!(count = ibv_poll_cq(rig->cq, 1, &completion)))
		sched_yield();
	CHECK(count == 1);
	if (completion.status)
		rig_disconnect(rig);
	return !completion.status;
}

void prove(struct rig *rig, const struct ibv_mr *source, const struct ibv_mr *target)
{
	CHECK(source && target);
	memset(target->addr, 0, target->length);
	CHECK(write_through(rig, source, (uintptr_t)target->addr, target->rkey, target->length));
	CHECK(!memcmp(source->addr, target->addr, target->length));
}
