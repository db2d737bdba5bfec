/* The cases that show a fault which the library still has. Take one out when it is mended. */
#pragma once

static const struct {
	const char *name, *watches;
} faults[] = {
	{ "ranks_of_one_user_share_the_limit", "uffd module" },
	{ "ranks_that_a_launcher_counts_share_the_limit", "uffd module" },
	{ "mlockall_after_opening_locks_little_too", "uffd module manual none" },
	{ "mremap_after_mprotect_and_back", "uffd" },
	{ "mremap_after_a_hole_is_refilled", "uffd" },
	{ "mremap_of_a_mapping_that_was_extended", "uffd" },
	{ "buffers_on_huge_pages_are_shrunk_to_their_headers", "uffd module" },
	{ "the_program_can_still_make_verbs_objects", "uffd module" },
	{ "the_opener_polls_in_real_time_on_its_own_cpu", "uffd" },
	{ "huge_pages_can_be_mapped_again_from_a_full_pool", "module" },
};
