/* usage: alone NIC WATCH. Built as C and as C++, with the shared and with the static library. */
#include <errno.h>
#include <pinfold.h>

#include "client.h"

#if PINFOLD_VERSION < 1000
#error "the version must be one that the preprocessor can compare"
#endif

static void check_versions(void)
{
	char text[32];

	snprintf(text, sizeof(text), "%d.%d.%d", PINFOLD_VERSION_MAJOR, PINFOLD_VERSION_MINOR, PINFOLD_VERSION_PATCH);
	EQUAL(pinfold_version(), PINFOLD_VERSION);
	OK(strncmp(pinfold_version_string(), text, strlen(text)));
}

static void count(void *ctx, uint32_t level, const char *message)
{
	EQUAL(level, PINFOLD_LOG_WARN);
	TRUE(strstr(message, "PINFOLD_OF_A_LATER_RELEASE"));
	EQUAL(pinfold_log_remove(count, ctx), -EDEADLK);
	++*(int *)ctx;
}

static void open_and_close(void)
{
	pinfold_domain *domain;

	OK(pinfold_domain_open(NULL, &domain));
	OK(pinfold_domain_close(domain));
}

static void check_logs(void)
{
	int errors = 0, warnings = 0;

	EQUAL(pinfold_log_add(PINFOLD_LOG_DEBUG + 1, count, &errors), -EINVAL);
	EQUAL(pinfold_log_add(PINFOLD_LOG_WARN, NULL, NULL), -EINVAL);
	OK(pinfold_log_add(PINFOLD_LOG_ERROR, count, &errors));
	OK(pinfold_log_add(PINFOLD_LOG_WARN, count, &warnings));
	OK(setenv("PINFOLD_OF_A_LATER_RELEASE", "1", 1));
	open_and_close();
	OK(pinfold_log_remove(count, &warnings));
	open_and_close();
	OK(unsetenv("PINFOLD_OF_A_LATER_RELEASE"));
	EQUAL(pinfold_log_remove(count, &warnings), -ENOENT);
	OK(pinfold_log_remove(count, &errors));
	EQUAL(errors, 0);
	EQUAL(warnings, 1);
}

int main(int argc, char **argv)
{
	EQUAL(argc, 3);
	check_versions();
	check_logs();

	struct client *client = client_open(argv[1], argv[2]);
	int caches = strcmp(argv[2], "none") != 0;
	char *buffer = map_buffer();

	for (int round = 0; round < 3; round++) {
		EQUAL(client_send(client, buffer), 0);
		EQUAL(client_send(client, buffer), caches);
		remap(buffer);
	}
	client_close(client);
	return 0;
}
