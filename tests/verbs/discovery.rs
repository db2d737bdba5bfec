//! Finding, adding and describing NICs.

use std::ffi::{c_int, c_void};

use pinfold::{Config, Domain, LinkLayer, Nic, NicOptions, rdma_devices};

use crate::double::{self, count, on_double};
use crate::rig::{Memory, PAGES, REMOTE, Rig, assert_refused};

fn domain() -> Domain {
    Domain::open(&Config::default()).unwrap()
}

fn names(domain: &Domain) -> Vec<String> {
    domain
        .nics()
        .map(|nic| domain.nic_info(nic).unwrap().name)
        .collect()
}

#[test]
fn all_devices_come_in_natural_order_without_the_unusable() {
    on_double("d10 d2,down=1 d3,denied=1 d1", || {
        assert_eq!(rdma_devices().unwrap(), ["d1", "d2", "d3", "d10"]);
        let domain = domain();
        domain.add_all_devices(&NicOptions::default()).unwrap();
        assert_eq!(names(&domain), ["d1", "d2", "d10"]);
        assert_refused(
            domain.add_device("d3", &NicOptions::default()),
            libc::EACCES,
            "/dev/infiniband",
        );
        assert_eq!(count("capability_queries"), 0);
    });
}

#[test]
fn a_named_list_is_added_in_its_order_or_not_at_all() {
    on_double("a b c", || {
        let (domain, options) = (domain(), NicOptions::default());
        assert_refused(
            domain.add_devices(&["a", "x"], &options),
            libc::ENODEV,
            "choose from a, b, c",
        );
        assert_refused(
            domain.add_devices(&["a", "A"], &options),
            libc::EINVAL,
            "a is named twice",
        );
        assert_eq!((domain.nics().len(), count("live_pds")), (0, 0));
        domain.add_devices(&["c", " A "], &options).unwrap();
        assert_eq!(names(&domain), ["c", "a"]);
    });
}

#[test]
fn no_device_and_a_null_pd_are_errors() {
    on_double("", || {
        let options = NicOptions::default();
        assert_refused(
            domain().add_all_devices(&options),
            libc::ENODEV,
            "has no RDMA device",
        );
        // SAFETY: null is refused.
        assert_refused(
            unsafe { domain().add_pd(std::ptr::null_mut(), &options) },
            libc::EINVAL,
            "null",
        );
    });
}

#[test]
fn a_nic_reports_its_limits_and_ports() {
    on_double(
        "ib,infiniband=1,dmabuf=1,max_mr_size=0x100000,max_mr=9",
        || {
            let mut rig = Rig::manual();
            let info = rig.domain.nic_info(rig.nics[0]).unwrap();
            assert_eq!(
                (info.max_registration_size, info.max_registrations),
                (1 << 20, 9)
            );
            assert!(info.dmabuf && !info.atomics && !info.relaxed_ordering);
            let [port] = info.ports[..] else {
                panic!("{info:?}")
            };
            assert_eq!(
                (port.number, port.active, port.link, port.lid),
                (1, true, LinkLayer::InfiniBand, 7)
            );
            assert_eq!((port.mtu, port.megabits_per_second), (4096, 200_000));

            let memory = Memory::new(PAGES);
            let lease = memory.acquire(&rig.domain, rig.nics[0], REMOTE).unwrap();
            rig.prove(0, &memory, lease.keys().rkey);
        },
    );
}

#[test]
fn relaxed_ordering_belongs_to_one_nic() {
    on_double("a b", || {
        let (domain, memory) = (domain(), Memory::new(PAGES));
        let strict = domain.add_device("a", &NicOptions::default()).unwrap();
        let lease = memory.acquire(&domain, strict, REMOTE).unwrap();
        assert_eq!(count("relaxed_mrs"), 0);
        let relaxed = domain
            .add_device("b", &NicOptions::default().relaxed_ordering(true))
            .unwrap();
        lease.keys_for(relaxed).unwrap();
        assert_eq!((count("relaxed_mrs"), count("registrations")), (1, 2));
        assert!(domain.nic_info(relaxed).unwrap().relaxed_ordering);
    });
}

#[test]
fn a_failing_nic_keeps_its_errno_to_itself() {
    on_double("good bad,fail=5", || {
        let (domain, memory) = (domain(), Memory::new(PAGES));
        let nics = domain
            .add_devices(&["good", "bad"], &NicOptions::default())
            .unwrap();
        assert_refused(
            memory.acquire(&domain, nics[1], REMOTE),
            libc::EIO,
            "ibv_reg_mr on bad",
        );
        let lease = memory.acquire(&domain, nics[0], REMOTE).unwrap();
        assert_refused(lease.keys_for(nics[1]), libc::EIO, "use another NIC");
        assert_eq!(count("live_mrs"), 1);
    });
}

#[test]
fn a_pd_is_served_by_the_copy_of_libibverbs_that_made_it() {
    type Step = unsafe extern "C" fn(*mut c_void) -> *mut c_void;
    on_double("a", || {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let path = folder.path().join("libibverbs-0a1b2c.so.1");
        std::fs::copy(&*double::LIBRARY, &path).unwrap();
        let (domain, memory) = (domain(), Memory::new(PAGES));
        domain.add_device("a", &NicOptions::default()).unwrap();
        // SAFETY: each of the three verbs takes a pointer and gives one, and nothing frees the PD.
        let (bundled, nic) = unsafe {
            let bundled = libloading::Library::new(&path).unwrap();
            let step = |name: &str, from| bundled.get::<Step>(name).unwrap()(from);
            let mut devices: c_int = 0;
            let device = *step("ibv_get_device_list", (&raw mut devices).cast()).cast();
            let pd = step("ibv_alloc_pd", step("ibv_open_device", device));
            (bundled, domain.add_pd(pd, &NicOptions::default()).unwrap())
        };
        let _lease = memory.acquire(&domain, nic, REMOTE).unwrap();
        assert_eq!(
            (
                double::count_in(&bundled, "registrations"),
                count("registrations")
            ),
            (1, 0)
        );
    });
}

#[test]
#[ignore = "skipped: needs the guest (tools/guest-tests)"]
fn soft_roce_describes_itself() {
    let domain = domain();
    domain.add_all_devices(&NicOptions::default()).unwrap();
    assert_eq!(names(&domain), ["rxe0", "rxe1", "rxe2", "rxe3"]);
    let info = domain.nic_info(Nic::new(2)).unwrap();
    let guid = std::fs::read_to_string("/sys/class/infiniband/rxe2/node_guid").unwrap();
    assert_eq!(format!("{:016x}", info.guid), guid.trim().replace(':', ""));
    assert_eq!((info.pci_address, info.numa_node), (None, None));
    assert!(info.atomics && !info.dmabuf);
    let port = info.ports[0];
    assert_eq!(
        (port.active, port.link, port.mtu),
        (true, LinkLayer::Ethernet, 4096)
    );
}
