/* usage: two_libraries NIC WATCH shared|static FIRST.so SECOND.so. Each library is client.c. */
#include <dlfcn.h>

#include "client.h"

struct library {
	void *handle;
	struct client *client;
	char *buffer;
};

#define CALL(library, name, ...) ((__typeof__(name) *)dlsym((library).handle, #name))(__VA_ARGS__)
#define SEND(library, buffer) CALL(library, client_send, (library).client, buffer)

static struct library load(const char *path, const char *nic, const char *watch)
{
	struct library library = { .handle = dlopen(path, RTLD_NOW) };

	if (!library.handle)
		fprintf(stderr, "%s\n", dlerror());
	TRUE(library.handle);
	library.client = CALL(library, client_open, nic, watch);
	library.buffer = map_buffer();
	return library;
}

static void unload(struct library library)
{
	CALL(library, client_close, library.client);
	OK(dlclose(library.handle));
}

int main(int argc, char **argv)
{
	EQUAL(argc, 6);

	struct library first = load(argv[4], argv[1], argv[2]), second = load(argv[5], argv[1], argv[2]);
	int one_copy = !strcmp(argv[3], "shared"), has_module = !strcmp(argv[2], "module");
	char *common = map_buffer();

	TRUE(first.handle != second.handle);
	for (int round = 0; round < 2; round++) {
		for (int hits = 0; hits <= 1; hits++) {
			EQUAL(SEND(first, first.buffer), hits);
			EQUAL(SEND(second, second.buffer), hits);
			EQUAL(SEND(first, common), hits);
			/* A mapping belongs to one userfaultfd, and each copy has its own. */
			EQUAL(SEND(second, common), hits && (one_copy || has_module));
		}
		remap(first.buffer);
		remap(second.buffer);
		remap(common);
	}

	CALL(first, client_make_a_mistake, first.client);
	EQUAL(CALL(first, client_complaints, first.client), 1);
	EQUAL(CALL(second, client_complaints, second.client), one_copy);

	/* Memory that an unloaded library watched can still be unmapped, and used by the other. */
	EQUAL(SEND(first, common), 0);
	unload(first);
	remap(common);
	EQUAL(SEND(second, common), 0);
	EQUAL(SEND(second, common), 1);
	CALL(second, client_make_a_mistake, second.client);
	unload(second);
	remap(common);
	return 0;
}
