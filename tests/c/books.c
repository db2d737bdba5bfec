#include "books.h"

static int reg(void *ctx, void *addr, size_t len, uint32_t access, struct pinfold_keys *keys,
	       void **cookie)
{
	struct books *books = ctx;
	uintptr_t key;

	if (books->error)
		return books->error;
	key = ++books->made;
	CHECK(key < sizeof(books->entries) / sizeof(*books->entries));
	books->entries[key].addr = addr;
	books->entries[key].len = len;
	books->entries[key].access = access;
	books->entries[key].live = 1;
	books->live++;
	*keys = (struct pinfold_keys){ key, ~(uint64_t)key };
	*cookie = (void *)key;
	return 0;
}

static void dereg(void *ctx, void *cookie)
{
	struct books *books = ctx;

	CHECK(atomic_exchange(&books->entries[(uintptr_t)cookie].live, 0));
	books->live--;
}

const struct pinfold_registrar_ops books_ops = { .size = sizeof(books_ops), .reg = reg, .dereg = dereg };

void books_add(struct books *books, pinfold_domain *domain)
{
	memset(books, 0, sizeof(*books));
	OK(pinfold_domain_add_registrar(domain, &books_ops, books, &books->nic));
}

int books_cover(const struct books *books, struct pinfold_keys keys, const char *addr, size_t len,
		uint32_t access)
{
	__auto_type entry = &books->entries[keys.lkey];

	return keys.rkey == ~keys.lkey && entry->live && entry->access == access &&
	       entry->addr <= addr && addr + len <= entry->addr + entry->len;
}
