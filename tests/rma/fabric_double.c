/*
 * A libfabric.so.1 with one provider, `cxi`, that has the modes of cxi and efa together, and aborts
 * when its caller breaks one. The real library's `tcp;ofi_rxm` moves the bytes, on loopback.
 *
 *     cc -shared -fPIC -DREAL='"/path/to/libfabric.so.1"' fabric_double.c -o libfabric.so.1
 *
 * Peers name memory by offset, as on cxi, or with DOUBLE_VIRT_ADDR set by address, as on efa.
 * It takes regions of under 4 GiB, and only the host's.
 */
#include <dlfcn.h>
#include <netinet/in.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>

#define NEED(holds, rule) ((holds) ? (void)0 : (fprintf(stderr, "cxi: %s\n", rule), abort()))
#define REAL_CALL(name) ((__typeof__(name) *)dlsym(real_library(), #name))
#define LOCKED __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&lock)
#define EACH(item, list) for (__typeof__(list) item = list; item; item = item->next)
#define PUSH(item, list) (item->next = list, list = item)
#define FORGET(list, item, unwanted) \
	for (__typeof__(list) *at = &list, item; (item = *at);) \
		if (unwanted) *at = item->next, free(item); else at = &item->next
/* All real objects of a kind share a table. This keeps it in `name_real`, and gives them `name_own`. */
#define TABLE(type, name) static struct type name##_real, name##_own
#define WRAP(table, name, ...) do { \
	__typeof__(name##_own) *own = &name##_own; \
	if (!name##_real.size) *own = name##_real = *table, __VA_ARGS__; \
	table = own; \
} while (0)

enum { SCRIBBLE = 0xa5 };
static const uint64_t REMOTE = FI_REMOTE_READ | FI_REMOTE_WRITE;

static struct region {
	struct fid_mr mr, *real;
	struct fid *domain, *endpoint;
	struct iovec bytes;
	uint64_t access;
	struct region *next;
} *regions;

static struct request {
	unsigned char *context;
	struct fid *endpoint;
	struct region *region;
	struct request *next;
} *requests;

static struct binding {
	struct fid *endpoint;
	struct fid_av *av;
	struct binding *next;
} *bindings;

TABLE(fi_ops_fabric, fabric); TABLE(fi_ops_domain, domain); TABLE(fi_ops_mr, mr); TABLE(fi_ops_cq, cq);
TABLE(fi_ops, domain_fid); TABLE(fi_ops, ep); TABLE(fi_ops_msg, msg); TABLE(fi_ops_rma, rma);
static int uses_descriptors;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void unlock(int *locked) { pthread_mutex_unlock(&lock); }
static int takes_addresses(void) { return !!getenv("DOUBLE_VIRT_ADDR"); }

static void *real_library(void)
{
	static void *library;
	NEED(library || (library = dlopen(REAL, RTLD_NOW)), dlerror());
	return library;
}

/* A key has its endpoint's port, a serial and the low half of its address, for the peer to check. */
static int region_enable(struct fid *fid, int command, void *argument)
{
	static uint16_t serial;
	struct region *region = (void *)fid;
	struct sockaddr_in own;
	size_t len = sizeof(own);
	LOCKED;
	NEED(command == FI_ENABLE && region->endpoint, "a region is enabled after it is bound");
	if (region->real || !(region->access & REMOTE))
		return 0;
	NEED(!fi_getname(region->endpoint, &own, &len), "a region's endpoint is enabled first");
	region->mr.key = (uint64_t)own.sin_port << 48 | (uint64_t)++serial << 32 |
			 (uint32_t)(uintptr_t)region->bytes.iov_base;
	return mr_real.regv(region->domain, &region->bytes, 1, region->access, 0, region->mr.key, 0,
			    &region->real, NULL);
}

static int region_bind(struct fid *fid, struct fid *to, uint64_t flags)
{
	struct region *region = (void *)fid;
	NEED(to->fclass == FI_CLASS_EP && !region->endpoint, "a region is bound once, to an endpoint");
	region->endpoint = to;
	return 0;
}

static int region_close(struct fid *fid)
{
	struct region *region = (void *)fid;
	LOCKED;
	EACH(request, requests)
		NEED(request->region != region, "a region was closed under a request");
	int result = region->real ? fi_close(&region->real->fid) : 0;
	FORGET(regions, other, other == region);
	return result;
}

static int region_open(struct fid *domain, const struct fi_mr_attr *attr, uint64_t flags, struct fid_mr **mr)
{
	static struct fi_ops ops = { sizeof(ops), region_close, region_bind, region_enable };
	if (attr->iface != FI_HMEM_SYSTEM || attr->iov_count != 1 || attr->mr_iov->iov_len >> 32)
		return -FI_ENOSYS;
	struct region *region = malloc(sizeof(*region));
	LOCKED;
	*region = (struct region){ { { FI_CLASS_MR, attr->context, &ops }, region, FI_KEY_NOTAVAIL },
				   .domain = domain, .bytes = *attr->mr_iov, .access = attr->access };
	PUSH(region, regions);
	*mr = &region->mr;
	return 0;
}

static void begin(struct fid_ep *ep, const void *buf, size_t len, void *desc, uint64_t right, void *context)
{
	struct region *region = NULL;
	LOCKED;
	EACH(live, regions)
		region = live == desc ? live : region;
	NEED(uses_descriptors, "descriptors are ignored unless enable_hybrid_mr_desc is called");
	NEED(region && region->endpoint, "a buffer needs the descriptor of a live, bound region");
	size_t offset = (uintptr_t)buf - (uintptr_t)region->bytes.iov_base, size = region->bytes.iov_len;
	NEED(offset <= size && len <= size - offset, "a buffer is outside its descriptor's region");
	NEED(region->access & right, "a buffer's region lacks the right for this request");
	NEED(context, "a request needs a context");
	EACH(other, requests)
		NEED(other->context != context, "two requests that are out have one context");
	struct request *request = malloc(sizeof(*request));
	*request = (struct request){ memset(context, SCRIBBLE, sizeof(struct fi_context2)), &ep->fid, region };
	PUSH(request, requests);
}

static void end(unsigned char *context)
{
	LOCKED;
	for (size_t i = 0; context && i < sizeof(struct fi_context2); i++)
		NEED(context[i] == SCRIBBLE, "a context was written while its request was out");
	FORGET(requests, request, request->context == context);
}

static ssize_t posted(ssize_t result, void *context) { return result ? end(context), result : 0; }

static uint64_t far_offset(struct fid_ep *ep, fi_addr_t peer, uint64_t addr, uint64_t key)
{
	struct sockaddr_in far = { 0 };
	size_t len = sizeof(far);
	LOCKED;
	EACH(binding, bindings)
		if (binding->endpoint == &ep->fid)
			fi_av_lookup(binding->av, peer, &far, &len);
	NEED(key != FI_KEY_NOTAVAIL, "a region has no key until it is enabled");
	NEED(key >> 48 == far.sin_port, "a region is reached only through the endpoint that it is bound to");
	NEED(takes_addresses() == !!(addr >> 32), "an address was given for an offset, or the reverse");
	return takes_addresses() ? (uint32_t)(addr - key) : addr;
}

static ssize_t post_send(struct fid_ep *ep, const void *buf, size_t len, void *desc, fi_addr_t peer, void *context)
{
	begin(ep, buf, len, desc, FI_SEND, context);
	return posted(msg_real.send(ep, buf, len, NULL, peer, context), context);
}

static ssize_t post_recv(struct fid_ep *ep, void *buf, size_t len, void *desc, fi_addr_t peer, void *context)
{
	begin(ep, buf, len, desc, FI_RECV, context);
	return posted(msg_real.recv(ep, buf, len, NULL, peer, context), context);
}

static ssize_t post_rma(struct fid_ep *ep, const struct fi_msg_rma *given, uint64_t flags, uint64_t right)
{
	struct fi_msg_rma msg = *given;
	struct fi_rma_iov far = *msg.rma_iov;
	NEED(msg.iov_count == 1 && msg.rma_iov_count == 1 && msg.desc, "a request has one buffer and its descriptor");
	begin(ep, msg.msg_iov->iov_base, msg.msg_iov->iov_len, *msg.desc, right, msg.context);
	far.addr = far_offset(ep, msg.addr, far.addr, far.key);
	msg.rma_iov = &far, msg.desc = NULL;
	return posted((right == FI_READ ? rma_real.readmsg : rma_real.writemsg)(ep, &msg, flags), msg.context);
}

static ssize_t post_read(struct fid_ep *ep, const struct fi_msg_rma *msg, uint64_t flags)
{
	return post_rma(ep, msg, flags, FI_READ);
}

static ssize_t post_write(struct fid_ep *ep, const struct fi_msg_rma *msg, uint64_t flags)
{
	return post_rma(ep, msg, flags, FI_WRITE);
}

static ssize_t cq_read(struct fid_cq *cq, void *entries, size_t room)
{
	ssize_t count = cq_real.read(cq, entries, room);
	for (ssize_t i = 0; i < count; i++)
		end(((struct fi_cq_msg_entry *)entries)[i].op_context);
	return count;
}

static ssize_t cq_read_error(struct fid_cq *cq, struct fi_cq_err_entry *entry, uint64_t flags)
{
	ssize_t count = cq_real.readerr(cq, entry, flags);
	return count > 0 ? end(entry->op_context), count : count;
}

static int cq_open(struct fid_domain *domain, struct fi_cq_attr *attr, struct fid_cq **cq, void *context)
{
	NEED(attr->format == FI_CQ_FORMAT_MSG, "the double reads only FI_CQ_FORMAT_MSG");
	int result = domain_real.cq_open(domain, attr, cq, context);
	LOCKED;
	if (!result)
		WRAP((*cq)->ops, cq, own->read = cq_read, own->readerr = cq_read_error);
	return result;
}

static int ep_bind(struct fid *ep, struct fid *to, uint64_t flags)
{
	LOCKED;
	if (to->fclass == FI_CLASS_AV) {
		struct binding *binding = malloc(sizeof(*binding));
		*binding = (struct binding){ ep, (void *)to };
		PUSH(binding, bindings);
	}
	return ep_real.bind(ep, to, flags);
}

static int ep_close(struct fid *ep)
{
	LOCKED;
	EACH(region, regions)
		NEED(region->endpoint != ep, "an endpoint was closed before a region that is bound to it");
	FORGET(requests, request, request->endpoint == ep);
	FORGET(bindings, binding, binding->endpoint == ep);
	return ep_real.close(ep);
}

/* Makes an info the double's, or the real provider's again. */
static struct fi_info *present(struct fi_info *info, int as_double)
{
	int modes = FI_MR_ENDPOINT | FI_MR_LOCAL | FI_MR_PROV_KEY | FI_MR_ALLOCATED | FI_MR_HMEM;
	free(info->fabric_attr->prov_name);
	info->fabric_attr->prov_name = strdup(as_double ? "cxi" : "tcp;ofi_rxm");
	info->caps = as_double ? info->caps | FI_HMEM : info->caps & ~FI_HMEM;
	info->mode = as_double ? FI_CONTEXT2 : 0;
	info->domain_attr->mr_mode = as_double ? modes | (takes_addresses() ? FI_MR_VIRT_ADDR : 0) : 0;
	return info;
}

static int ep_open(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context)
{
	int result = domain_real.endpoint(domain, info = present(fi_dupinfo(info), 0), ep, context);
	fi_freeinfo(info);
	if (result)
		return result;
	LOCKED;
	WRAP((*ep)->fid.ops, ep, own->bind = ep_bind, own->close = ep_close);
	WRAP((*ep)->msg, msg, *own = (struct fi_ops_msg){ sizeof(*own), .send = post_send, .recv = post_recv });
	WRAP((*ep)->rma, rma, *own = (struct fi_ops_rma){ sizeof(*own), .readmsg = post_read, .writemsg = post_write });
	return 0;
}

static int enable_hybrid_mr_desc(struct fid *domain, _Bool is_on) { return uses_descriptors = is_on, 0; }

static int domain_ops_open(struct fid *domain, const char *name, uint64_t flags, void **ops, void *context)
{
	static void *table[] = { NULL, NULL, enable_hybrid_mr_desc };
	*ops = table;
	return strcmp(name, "dom_ops_v3") ? -FI_EINVAL : 0;
}

static int domain_open(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain, void *context)
{
	int result = fabric_real.domain(fabric, info = present(fi_dupinfo(info), 0), domain, context);
	fi_freeinfo(info);
	if (result)
		return result;
	LOCKED;
	WRAP((*domain)->fid.ops, domain_fid, own->ops_open = domain_ops_open);
	WRAP((*domain)->ops, domain, own->endpoint = ep_open, own->cq_open = cq_open);
	WRAP((*domain)->mr, mr, *own = (struct fi_ops_mr){ sizeof(*own), .regattr = region_open });
	return 0;
}

int fi_fabric(struct fi_fabric_attr *attr, struct fid_fabric **fabric, void *context)
{
	struct fi_fabric_attr real = *attr;
	real.prov_name = "tcp;ofi_rxm";
	int result = REAL_CALL(fi_fabric)(&real, fabric, context);
	LOCKED;
	if (!result)
		WRAP((*fabric)->ops, fabric, own->domain = domain_open);
	return result;
}

int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
	       const struct fi_info *hints, struct fi_info **info)
{
	struct fi_info *real = present(fi_dupinfo(hints), 1);
	const char *name = hints ? hints->fabric_attr->prov_name : NULL;
	int is_refused = hints && ((name && strcmp(name, "cxi")) || hints->ep_attr->type == FI_EP_MSG ||
		real->mode & ~hints->mode || real->domain_attr->mr_mode & ~hints->domain_attr->mr_mode);
	present(real, 0)->addr_format = FI_SOCKADDR_IN;
	real->caps |= FI_MSG | FI_RMA;
	int result = is_refused ? -FI_ENODATA : REAL_CALL(fi_getinfo)(version, "127.0.0.1", NULL, FI_SOURCE, real, info);
	fi_freeinfo(real);
	if (!result)
		EACH(offer, *info)
			present(offer, 1);
	return result;
}

uint32_t fi_version(void) { return REAL_CALL(fi_version)(); }
void fi_freeinfo(struct fi_info *info) { REAL_CALL(fi_freeinfo)(info); }
struct fi_info *fi_dupinfo(const struct fi_info *info) { return REAL_CALL(fi_dupinfo)(info); }
const char *fi_strerror(int code) { return REAL_CALL(fi_strerror)(code); }
