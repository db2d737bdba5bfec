/* A case runs in a process of its own, once under each of its watches, and fails by exiting. */
#pragma once

#include "../device.h"

struct test_case {
	const char *file, *name, *watches;
	void (*run)(void);
	struct test_case *next;
};

void add_case(struct test_case *added);
_Noreturn void skip(const char *why);

/* The watch `module` is tried only in the guest. */
#define CASE(name, watches)                                                      \
	static void name(void);                                                  \
	__attribute__((constructor)) static void add_##name(void)                \
	{                                                                        \
		static struct test_case it = { __FILE__, #name, watches, name }; \
		add_case(&it);                                                   \
	}                                                                        \
	static void name(void)

/* If set, it is asked before each allocation of the process, and false makes that fail. */
extern bool (*_Atomic may_allocate)(size_t len);
