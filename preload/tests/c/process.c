/* Threads, cancellation and fork. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rig.h"

#define THREADS 4

static struct rig rig;
static _Atomic(struct ibv_mr *) last;

static void transfer(struct rig *on, char *from, char *to)
{
	struct ibv_mr *source = ibv_reg_mr(on->pd, from, LEN, LOCAL);
	struct ibv_mr *target = ibv_reg_mr(on->pd, to, LEN, REMOTE);

	prove(on, source, target);
	CHECK(!ibv_dereg_mr(source) && !ibv_dereg_mr(target));
}

/* Each thread deregisters what another has registered. */
static void *trade(void *memory)
{
	struct rig own = { .context = rig.context, .pd = rig.pd };
	char *to = map(LEN);

	for (int round = 0; round < 400; round++) {
		struct ibv_mr *mr = ibv_reg_mr(rig.pd, memory, round + 1, LOCAL);

		CHECK(mr && mr->addr == memory && mr->length == round + 1u);
		mr = atomic_exchange(&last, mr);
		CHECK(!mr || !ibv_dereg_mr(mr));
		if (round % 100 == 0)
			transfer(&own, memory, to);
	}
	rig_disconnect(&own);
	return NULL;
}

static void threads(void)
{
	pthread_t traders[THREADS];

	rig = rig_open();
	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_create(&traders[i], NULL, trade, map(LEN)));
	for (int i = 0; i < THREADS; i++)
		CHECK(!pthread_join(traders[i], NULL));
	CHECK(!ibv_dereg_mr(last));
	rig_close(&rig);
}

static void *register_while_cancelled(void *finished)
{
	char *memory = map(LEN);

	pthread_cancel(pthread_self());
	for (int round = 0; round < 8; round++) {
		struct ibv_mr *mr = ibv_reg_mr(rig.pd, memory, LEN, round % 2 ? LOCAL : REMOTE);

		/* The release is then the one to deregister. */
		if (round >= 4)
			remap(memory, LEN);
		CHECK(mr && !ibv_dereg_mr(mr));
	}
	*(bool *)finished = true;
	pthread_testcancel();
	return NULL;
}

/* libibverbs itself may be cancelled in its write(), so this holds only with the preload. */
static void cancelled(void)
{
	bool finished = false;
	pthread_t thread;
	void *result;

	rig = rig_open();
	CHECK(!pthread_create(&thread, NULL, register_while_cancelled, &finished));
	CHECK(!pthread_join(thread, &result) && result == PTHREAD_CANCELED && finished);
	rig_close(&rig);
}

static void forked(void)
{
	char *from = map(LEN), *to = map(LEN);
	struct ibv_mr *held;
	int status;

	rig = rig_open();
	transfer(&rig, from, to);
	CHECK(held = ibv_reg_mr(rig.pd, map(LEN), LEN, REMOTE));
	if (fork() == 0) {
		rig = rig_open();
		for (int round = 0; round < 4; round++)
			transfer(&rig, from, to);
		rig_close(&rig);
		exit(0);
	}
	CHECK(wait(&status) > 0 && status == 0);
	transfer(&rig, from, to);
	prove(&rig, held, held);
	CHECK(!ibv_dereg_mr(held));
	rig_close(&rig);
}

const struct test process_tests[] = { { "threads", threads }, { "cancelled", cancelled }, { "fork", forked }, {} };
