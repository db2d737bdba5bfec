/* A library with a global array, whose constructor and destructor do what the program says. */
#include "rig.h"

char plugin_array[256 * KIB];

__attribute__((constructor)) static void load(void)
{
	if (on_load)
		on_load(plugin_array, sizeof(plugin_array));
}

__attribute__((destructor)) static void unload(void)
{
	if (on_unload)
		on_unload(plugin_array, sizeof(plugin_array));
}
