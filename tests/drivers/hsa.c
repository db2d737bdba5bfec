/* A stand-in for the HSA runtime, under the one for HIP. */
#include <hsa/hsa.h>
#include <unistd.h>

#include "vram.h"

hsa_status_t hsa_system_get_info(hsa_system_info_t attribute, void *value)
{
	VRAM_LOCKED;

	if (!vram_counts.initialised)
		return HSA_STATUS_ERROR_NOT_INITIALIZED;
	if (attribute != HSA_SYSTEM_INFO_VERSION_MAJOR)
		return HSA_STATUS_ERROR_INVALID_ARGUMENT;
	*(uint16_t *)value = 1;
	return HSA_STATUS_SUCCESS;
}

/* The dma-buf is the whole of one allocation. */
hsa_status_t hsa_amd_portable_export_dmabuf(const void *start, size_t len, int *fd, uint64_t *offset)
{
	VRAM_LOCKED;
	struct vram_range *range = vram_find((uintptr_t)start);

	if (!range || (uintptr_t)start + len > range->base + range->len)
		return HSA_STATUS_ERROR_INVALID_ALLOCATION;
	*offset = (uintptr_t)start - range->base;
	*fd = vram_export(range->base, range->len);
	return *fd < 0 ? HSA_STATUS_ERROR : HSA_STATUS_SUCCESS;
}
