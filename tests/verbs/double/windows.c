/* Type 1 memory windows, with the checks of mlx5's provider and of Soft-RoCE's rxe_mw.c. */
#include <stdlib.h>

#include "double.h"

enum { LIKE_MLX5 = 1, LIKE_SOFT_ROCE, NEVER_UNBINDS };

/* Above every MR's key. Below it come the window's handle, and 8 bits of tag. */
#define WINDOW_KEY 0x80000000u

struct mw {
	struct ibv_mw ibv;
	uint32_t rkey; /* as the NIC knows it */
	struct ibv_mw_bind_info bound;
};

static struct mw *mws[MAX_OBJECTS];

struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
	struct device *device = device_of(pd->context);
	static uint8_t tag;
	uint32_t handle = 0;
	struct mw *mw;
	LOCKED;

	REQUIRE(type == IBV_MW_TYPE_1);
	if (!device->windows || device->live_mws == device->max_mw)
		return errno = device->windows ? ENOMEM : EOPNOTSUPP, NULL;
	while (mws[handle])
		REQUIRE(++handle < MAX_OBJECTS);
	mw = mws[handle] = calloc(1, sizeof(*mw));
	mw->rkey = WINDOW_KEY | handle << 8 | tag++;
	mw->ibv = (struct ibv_mw){ pd->context, pd, mw->rkey, handle, type };
	((struct pd *)pd)->users++;
	device->live_mws++;
	counters.live_mws++;
	return &mw->ibv;
}

static void point(struct mw *mw, struct ibv_mw_bind_info target)
{
	if (mw->bound.length)
		((struct mr *)mw->bound.mr)->bound_windows--;
	mw->bound = target;
	if (mw->bound.length)
		((struct mr *)mw->bound.mr)->bound_windows++;
}

int dealloc_mw(struct ibv_mw *ibv)
{
	LOCKED;

	point((struct mw *)ibv, (struct ibv_mw_bind_info){});
	mws[ibv->handle] = NULL;
	((struct pd *)ibv->pd)->users--;
	device_of(ibv->context)->live_mws--;
	counters.live_mws--;
	free(ibv);
	return 0;
}

int bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
	struct ibv_send_wr *refused, wr = {
		.wr_id = bind->wr_id, .opcode = IBV_WR_BIND_MW, .send_flags = bind->send_flags,
		.bind_mw = { mw, ibv_inc_rkey(mw->rkey), bind->bind_info },
	};
	int error;

	{
		LOCKED;

		/* mlx5 reads past the public struct, and Soft-RoCE reads it even to unbind. */
		REQUIRE(bind->bind_info.mr && is_real_mr(bind->bind_info.mr));
	}
	if (((struct mr *)bind->bind_info.mr)->is_dmabuf || bind->bind_info.length > 1ULL << 31)
		return EOPNOTSUPP;
	error = ibv_post_send(qp, &wr, &refused);
	if (!error)
		mw->rkey = wr.bind_mw.rkey;
	return error;
}

enum ibv_wc_status run_bind(struct ibv_qp *qp, struct ibv_send_wr *wr)
{
	struct ibv_mw_bind_info target = wr->bind_mw.bind_info;
	struct device *device = device_of(qp->context);
	struct mw *mw = (struct mw *)wr->bind_mw.mw;
	struct mr *mr = (struct mr *)target.mr;
	unsigned int writes = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
	unsigned int needed = IBV_ACCESS_MW_BIND | (target.mw_access_flags & writes ? IBV_ACCESS_LOCAL_WRITE : 0);

	REQUIRE(qp->qp_type == IBV_QPT_RC && qp->pd == mw->ibv.pd && qp->pd == mr->ibv.pd);
	REQUIRE(!(target.mw_access_flags & ~(writes | IBV_ACCESS_REMOTE_READ)));
	counters.binds++;
	if (++device->binds == device->bad_bind)
		return IBV_WC_MW_BIND_ERR;
	if (target.length && (needed & ~mr->access || !is_within(target.addr, target.length, mr->iova, mr->ibv.length)))
		return IBV_WC_MW_BIND_ERR;
	if (target.length || device->windows != NEVER_UNBINDS) {
		mw->rkey = wr->bind_mw.rkey;
		point(mw, target);
	}
	return IBV_WC_SUCCESS;
}

struct mr *find_window(struct ibv_pd *pd, uint32_t key, uint64_t addr, size_t len, unsigned int access)
{
	uint32_t handle = (key ^ WINDOW_KEY) >> 8;
	struct mw *mw = handle < MAX_OBJECTS ? mws[handle] : NULL;
	struct mr *mr;

	if (!mw || mw->rkey != key || mw->ibv.pd != pd || !mw->bound.length || access & ~mw->bound.mw_access_flags)
		return NULL;
	mr = (struct mr *)mw->bound.mr;
	if (device_of(pd->context)->windows == LIKE_SOFT_ROCE)
		return is_within(addr, len, mr->iova, mr->ibv.length) ? mr : NULL;
	return is_within(addr, len, mw->bound.addr, mw->bound.length) ? mr : NULL;
}
