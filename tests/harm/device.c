#include <infiniband/verbs.h>

#include "device.h"

#define WORD sizeof(uint64_t)

static struct device *new_device(const char *settings)
{
	struct device *device = calloc(1, sizeof(*device));

	CHECK(device);
	OK(pthread_mutex_init(&device->lock, NULL));
	device->domain = open_domain(settings, 0);
	return device;
}

struct device *open_ring(const char *settings)
{
	struct device *device = new_device(settings);
	uint32_t nic;

	OK(io_uring_queue_init(2, &device->ring, 0));
	CHECK((device->file = memfd_create("words", MFD_CLOEXEC)) >= 0);
	OK(pinfold_domain_add_io_uring(device->domain, device->ring.ring_fd, 1024, &nic));
	return device;
}

static void connect_to_itself(struct ibv_qp *pair)
{
	struct ibv_qp_attr to = {
		.qp_access_flags = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE,
		.ah_attr = { .grh = { .sgid_index = 1, .hop_limit = 1 }, .is_global = 1, .port_num = 1 },
		.dest_qp_num = pair->qp_num,
		.path_mtu = IBV_MTU_256,
		.max_dest_rd_atomic = 1,
		.max_rd_atomic = 1,
		.retry_cnt = 7,
		.timeout = 20,
		.port_num = 1,
	};
	const int needs[] = {
		[IBV_QPS_INIT] = IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS,
		[IBV_QPS_RTR] = IBV_QP_AV | IBV_QP_DEST_QPN | IBV_QP_PATH_MTU | IBV_QP_RQ_PSN |
				IBV_QP_MIN_RNR_TIMER | IBV_QP_MAX_DEST_RD_ATOMIC,
		[IBV_QPS_RTS] = IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
				IBV_QP_MAX_QP_RD_ATOMIC,
	};

	OK(ibv_query_gid(pair->context, 1, 1, &to.ah_attr.grh.dgid));
	for (to.qp_state = IBV_QPS_INIT; to.qp_state <= IBV_QPS_RTS; to.qp_state++)
		OK(ibv_modify_qp(pair, &to, IBV_QP_STATE | needs[to.qp_state]));
}

struct device *open_device(const char *settings)
{
	struct ibv_qp_init_attr shape = { .qp_type = IBV_QPT_RC, .cap = { 1, 1, 1, 1, 0 }, .sq_sig_all = 1 };
	int rights = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
	struct ibv_context *context;
	struct device *device;
	struct ibv_pd *pd;
	uint32_t nic;

	if (!in_guest())
		return open_ring(settings);
	device = new_device(settings);
	OK(pinfold_domain_add_device(device->domain, "rxe0", NULL, &nic));
	OK(pinfold_nic_verbs(device->domain, nic, &context, &pd));
	CHECK((shape.send_cq = shape.recv_cq = ibv_create_cq(context, 2, NULL, NULL, 0)));
	CHECK((device->pair = ibv_create_qp(pd, &shape)));
	CHECK((device->word = ibv_reg_mr(pd, map_shared(PAGE), PAGE, rights)));
	connect_to_itself(device->pair);
	return device;
}

void close_device(struct device *device)
{
	if (device->pair) {
		struct ibv_cq *completions = device->pair->send_cq;

		OK(ibv_destroy_qp(device->pair));
		OK(ibv_destroy_cq(completions));
		OK(ibv_dereg_mr(device->word));
		OK(pinfold_domain_close(device->domain));
	} else {
		OK(pinfold_domain_close(device->domain));
		io_uring_queue_exit(&device->ring);
		close(device->file);
	}
	free(device);
}

static void move_by_rdma(struct device *device, uint64_t key, void *addr, uint64_t *word, bool inward)
{
	struct ibv_sge local = { (uintptr_t)addr, WORD, key };
	struct ibv_send_wr *refused, request = {
		.opcode = inward ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE,
		.wr.rdma = { (uintptr_t)device->word->addr, device->word->rkey },
		.sg_list = &local,
		.num_sge = 1,
	};
	struct ibv_wc done;

	memcpy(device->word->addr, word, WORD);
	OK(ibv_post_send(device->pair, &request, &refused));
	while (!ibv_poll_cq(device->pair->send_cq, 1, &done))
		sched_yield();
	CHECK(done.status == IBV_WC_SUCCESS);
	memcpy(word, device->word->addr, WORD);
}

static void move_by_ring(struct device *device, uint64_t key, void *addr, uint64_t *word, bool inward)
{
	struct io_uring_sqe *request = io_uring_get_sqe(&device->ring);
	struct io_uring_cqe *done;

	if (inward) {
		CHECK(pwrite(device->file, word, WORD, 0) == WORD);
		io_uring_prep_read_fixed(request, device->file, addr, WORD, 0, key);
	} else {
		io_uring_prep_write_fixed(request, device->file, addr, WORD, 0, key);
	}
	CHECK(io_uring_submit(&device->ring) == 1);
	while (io_uring_wait_cqe(&device->ring, &done))
		continue;
	CHECK(done->res == WORD);
	io_uring_cqe_seen(&device->ring, done);
	if (!inward)
		CHECK(pread(device->file, word, WORD, 0) == WORD);
}

static uint64_t move(struct device *device, const pinfold_lease *lease, void *addr, uint64_t word, bool inward)
{
	pthread_mutex_lock(&device->lock);
	(device->pair ? move_by_rdma : move_by_ring)(device, lease->keys.lkey, addr, &word, inward);
	pthread_mutex_unlock(&device->lock);
	return word;
}

uint64_t device_read(struct device *device, const pinfold_lease *lease, const void *addr)
{
	return move(device, lease, (void *)addr, 0, false);
}

int transfer(struct device *device, char *addr, size_t len, uint32_t access)
{
	uint64_t stamp = __atomic_add_fetch(&device->stamp, 1, __ATOMIC_RELAXED), reply = ~stamp;
	char *last = addr + len - WORD;
	pinfold_lease lease;
	bool right;
	int error;

	memcpy(addr, &stamp, WORD);
	memcpy(last, &stamp, WORD);
	error = pinfold_acquire(device->domain, 0, addr, len, access, &lease);
	if (error)
		return error;
	right = device_read(device, &lease, addr) == stamp;
	if (access) {
		move(device, &lease, last, reply, true);
		right &= !memcmp(last, &reply, WORD);
	} else {
		right &= device_read(device, &lease, last) == stamp;
	}
	pinfold_release(&lease);
	return right ? 0 : WRONG_BYTES;
}

bool transfer_hits(struct device *device, char *addr, size_t len)
{
	uint64_t before = counter(device->domain, "registrations");

	OK(transfer(device, addr, len, PINFOLD_LOCAL_WRITE));
	return counter(device->domain, "registrations") == before;
}
