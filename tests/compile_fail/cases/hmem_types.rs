use pinfold::hmem::*;

fn right(own: Allocation, peer: PeerMapping, bytes: &mut [u8]) -> pinfold::Result<()> {
    own.base().ipc_handle()?;
    own.ptr().slice(8..)?.share()?;
    own.ptr().export()?;
    copy(&mut *bytes, peer.ptr())?;
    copy(HostPtr::from(bytes), own.ptr())?;
    own.free()
}

fn generic<'a>(to: impl Destination<'a> + Copy, other: impl Destination<'a>) {
    fill(to, 0);
    copy(other, to);
}

fn only_a_base_makes_an_ipc_handle(interior: DevicePtr, host: HostPtr) {
    interior.ipc_handle(); //~ E0599 ipc_handle DevicePtr
    host.ipc_handle(); //~ E0599 ipc_handle HostPtr
}

fn pointers_do_not_stand_in_for_each_other(driver: Driver, device: DevicePtr, peer: PeerPtr) {
    let _: BasePtr = device; //~ E0308 BasePtr DevicePtr
    let _: DevicePtr = peer; //~ E0308 DevicePtr PeerPtr
    unsafe { driver.register_host(device) }; //~ E0308 HostPtr DevicePtr
}

fn a_peers_mapping_is_not_freed_exported_or_shared(peer: PeerMapping) {
    peer.ptr().export(); //~ E0599 export PeerPtr
    peer.ptr().share(); //~ E0599 share PeerPtr
    peer.free(); //~ E0599 free PeerMapping
}

fn the_cpu_does_not_follow_a_device_pointer(device: DevicePtr) -> u8 {
    *device //~ E0614 DevicePtr
}

fn shared_bytes_are_not_written(bytes: &[u8], device: DevicePtr) {
    copy(bytes, device); //~ E0277 Destination
}

fn a_host_pointer_stays_on_its_thread(host: HostPtr<'static>) {
    std::thread::spawn(move || fill(host, 0)); //~ E0277 Cell<u8>
}

fn a_slot_lends_no_reference(slot: pinfold::space::Slot) {
    let _: &[u8] = &slot; //~ E0308 Slot
}
