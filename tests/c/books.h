/* A NIC that pins nothing and keeps books. A key is the number of its entry. */
#pragma once

#include <stdatomic.h>

#include "check.h"

struct books {
	struct {
		char *addr;
		size_t len;
		uint32_t access;
		atomic_bool live;
	} entries[64];
	atomic_uint made, live;
	/* What registering answers. */
	int error;
	uint32_t nic;
};

extern const struct pinfold_registrar_ops books_ops;

void books_add(struct books *books, pinfold_domain *domain);
/* Whether these keys are alive, and good for these bytes with these rights. */
int books_cover(const struct books *books, struct pinfold_keys keys, const char *addr, size_t len,
		uint32_t access);

void check_bad_input(void);
