/* Adds ibv_rereg_mr to the double of libibverbs, since Soft-RoCE's provider has none. */
#include "double.h"

int ibv_rereg_mr(struct ibv_mr *ibv, int changes, struct ibv_pd *pd, void *addr, size_t len, int access)
{
	struct mr *mr = (struct mr *)ibv;
	LOCKED;

	REQUIRE(ibv->handle < MAX_OBJECTS && !(changes & IBV_REREG_MR_CHANGE_PD));
	if (changes & IBV_REREG_MR_CHANGE_TRANSLATION && (!addr || !len))
		return errno = EINVAL, IBV_REREG_MR_ERR_INPUT;
	put_pages(mr);
	if (changes & IBV_REREG_MR_CHANGE_TRANSLATION) {
		mr->iova = (uintptr_t)(ibv->addr = addr);
		ibv->length = len;
	}
	if (changes & IBV_REREG_MR_CHANGE_ACCESS)
		mr->access = access;
	REQUIRE(!get_pages(mr));
	return 0;
}
