/*
 * Puts through libfabric's tcp provider and nothing else: writes that complete on delivery, with
 * both sides spinning on their completion queues. The variant is "msg" or "rdm".
 */
#include <arpa/inet.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include "contender.h"

#define TRY(call) check(#call, call)
#define KEY 1

static struct fi_info *info;
static struct fid_domain *domain;
static struct fid_eq *eq;
static struct fid_cq *cq;
static struct fid_av *av;
static struct fid_ep *ep;
static struct sockaddr_in target;
static fi_addr_t peer = FI_ADDR_UNSPEC;
static bool serves, connects;
static char *source;

static ssize_t check(const char *call, ssize_t status)
{
	if (status < 0) {
		fprintf(stderr, "%s: %s\n", call, fi_strerror(-status));
		exit(1);
	}
	return status;
}

static void open_endpoint(struct fi_info *from)
{
	TRY(fi_endpoint(domain, from, &ep, NULL));
	TRY(fi_ep_bind(ep, connects ? &eq->fid : &av->fid, 0));
	TRY(fi_ep_bind(ep, &cq->fid, FI_TRANSMIT | FI_RECV));
	TRY(fi_enable(ep));
}

static struct fi_info *await_event(uint32_t expected)
{
	struct fi_eq_cm_entry entry;
	uint32_t event;

	TRY(fi_eq_sread(eq, &event, &entry, sizeof(entry), 20000, 0));
	TRY(event == expected ? 0 : -FI_EOTHER);
	return entry.info;
}

static size_t reap(void)
{
	struct fi_cq_entry entries[64];
	ssize_t count = fi_cq_read(cq, entries, 64);

	return count == -FI_EAGAIN ? 0 : check("fi_cq_read", count);
}

static void *spin(void *unused)
{
	for (;;)
		reap();
	return NULL;
}

void contender_open(bool is_target, const char *variant, int port, char *memory, size_t len)
{
	struct fi_cq_attr cq_attr = { .format = FI_CQ_FORMAT_CONTEXT, .size = 2048 };
	struct fi_eq_attr eq_attr = { .wait_obj = FI_WAIT_UNSPEC };
	struct fi_av_attr av_attr = { .type = FI_AV_TABLE };
	struct fi_info *hints = fi_allocinfo();
	struct fid_fabric *fabric;
	struct fid_pep *listener;
	struct fid_mr *mr;
	char service[16];

	serves = is_target;
	connects = !strcmp(variant, "msg");
	source = memory;
	target = (struct sockaddr_in){ AF_INET, htons(port), { htonl(INADDR_LOOPBACK) } };
	snprintf(service, sizeof(service), "%d", serves ? port : 0);
	hints->caps = FI_MSG | FI_RMA;
	hints->addr_format = FI_SOCKADDR_IN;
	hints->ep_attr->type = connects ? FI_EP_MSG : FI_EP_RDM;
	hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
	hints->domain_attr->threading = FI_THREAD_DOMAIN;
	hints->domain_attr->data_progress = FI_PROGRESS_MANUAL;
	hints->fabric_attr->prov_name = strdup("tcp");
	TRY(fi_getinfo(FI_VERSION(1, 17), "127.0.0.1", service, FI_SOURCE, hints, &info));
	TRY(fi_fabric(info->fabric_attr, &fabric, NULL));
	TRY(fi_domain(fabric, info, &domain, NULL));
	TRY(fi_cq_open(domain, &cq_attr, &cq, NULL));
	if (serves)
		TRY(fi_mr_reg(domain, memory, len, FI_REMOTE_WRITE, 0, KEY, 0, &mr, NULL));
	if (connects)
		TRY(fi_eq_open(fabric, &eq_attr, &eq, NULL));
	else
		TRY(fi_av_open(domain, &av_attr, &av, NULL));
	if (connects && serves) {
		TRY(fi_passive_ep(fabric, info, &listener, NULL));
		TRY(fi_pep_bind(listener, &eq->fid, 0));
		TRY(fi_listen(listener));
	} else {
		open_endpoint(info);
	}
}

void contender_meet(void)
{
	pthread_t thread;

	if (connects && serves) {
		open_endpoint(await_event(FI_CONNREQ));
		TRY(fi_accept(ep, NULL, 0));
	} else if (connects) {
		TRY(fi_connect(ep, &target, NULL, 0));
	} else if (!serves) {
		TRY(fi_av_insert(av, &target, 1, &peer, 0, NULL));
	}
	if (connects)
		await_event(FI_CONNECTED);
	if (serves)
		TRY(-pthread_create(&thread, NULL, spin, NULL));
}

static ssize_t post(char *from, uint64_t to, size_t len)
{
	struct fi_rma_iov remote = { to, len, KEY };
	struct iovec local = { from, len };
	struct fi_msg_rma message = {
		.msg_iov = &local, .iov_count = 1, .addr = peer, .rma_iov = &remote, .rma_iov_count = 1,
	};
	ssize_t status = fi_writemsg(ep, &message, FI_COMPLETION | FI_DELIVERY_COMPLETE);

	return status == -FI_EAGAIN ? 0 : check("fi_writemsg", status) + 1;
}

void contender_put(const struct block *blocks, size_t count, size_t times, size_t piece, size_t window)
{
	size_t out = 0;

	while (times--) {
		for (const struct block *block = blocks; block < blocks + count; block++) {
			for (size_t done = 0; done < block->len; done += piece, out++) {
				size_t len = block->len - done < piece ? block->len - done : piece;

				while (out == window || !post(source + block->from + done, block->to + done, len))
					out -= reap();
			}
		}
		while (out)
			out -= reap();
	}
}
