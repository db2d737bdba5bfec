/* Has UCX patch libc's memory calls. Under the manual watch, its events reach pinfold. */
#include <ucm/api/ucm.h>

#include "check.h"

static pinfold_domain *_Atomic listener;
static _Atomic unsigned long events;

static void unmapped(ucm_event_type_t type, ucm_event_t *event, void *arg)
{
	pinfold_domain *domain = listener;

	(void)type, (void)arg;
	events++;
	if (domain)
		OK(pinfold_invalidate_deferred(domain, event->vm_unmapped.address,
					       event->vm_unmapped.size));
}

void report_unmaps_to(pinfold_domain *domain)
{
	listener = domain && watch_of(domain) == PINFOLD_WATCH_MANUAL ? domain : NULL;
	if (domain)
		CHECK(ucm_set_event_handler(UCM_EVENT_VM_UNMAPPED, 0, unmapped, NULL) == UCS_OK);
	else
		CHECK(events);
}
