use pinfold::rma::*;

fn right(endpoint: &Endpoint, remote: &RemoteSegment, segment: Segment) {
    let mut bytes = vec![0; 100];
    endpoint.get(remote, 0, &mut bytes);
    std::mem::forget(endpoint.start_get(remote, 0, &segment));
}

fn a_destroyed_segment_is_not_published(
    team: &Team,
    at: &Endpoint,
    segment: Segment,
    tcp: &mut TcpGather,
) {
    let binding = at.bind(&segment).unwrap();
    segment.destroy(); //~ E0505 segment
    team.publish(&[binding], tcp);
}

fn a_transfer_that_can_be_leaked_takes_no_borrow(endpoint: &Endpoint, remote: &RemoteSegment) {
    let mut bytes = vec![0; 100];
    std::mem::forget(endpoint.start_get(remote, 0, &mut bytes)); //~ E0597 bytes
}

fn a_batch_keeps_its_borrows(endpoint: &Endpoint, remote: &RemoteSegment) {
    let (mut bytes, mut batch) = (vec![0; 100], Batch::new());
    batch.get(remote, 0, &mut bytes);
    drop(bytes); //~ E0505 bytes
    endpoint.run(batch);
}
