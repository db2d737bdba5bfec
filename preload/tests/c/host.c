/* Loads a plug-in, and links no libibverbs itself. usage: host PLUG-IN [deepbind] */
#include <dlfcn.h>
#include <stdio.h>

int main(int argc, char **argv)
{
	void *plug_in = dlopen(argv[1], RTLD_LAZY | RTLD_LOCAL | (argc > 2 ? RTLD_DEEPBIND : 0));

	if (!plug_in)
		fprintf(stderr, "%s\n", dlerror());
	return !plug_in || dlclose(plug_in);
}
