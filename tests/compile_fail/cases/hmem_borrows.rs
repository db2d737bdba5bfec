use pinfold::hmem::*;

fn no_pointer_outlives_its_allocation(own: Allocation) {
    let pointer = own.ptr();
    own.free(); //~ E0505 own
    fill(pointer, 0);
}

fn no_pointer_outlives_its_mapping(peer: PeerMapping) {
    let pointer = peer.ptr();
    drop(peer); //~ E0505 peer
    fill(pointer, 0);
}

fn nothing_is_freed_twice(own: Allocation) {
    own.free();
    own.free(); //~ E0382 own
}

fn no_reference_covers_what_a_host_pointer_writes(bytes: &mut [u8]) {
    let host = HostPtr::from(&mut *bytes);
    let shared = &*bytes; //~ E0502 bytes
    fill(host, shared[0]);
}
