use pinfold::rma::*;

fn right(team: &Team, endpoint: &Endpoint, segment: &Segment, gather: &mut TcpGather) {
    team.publish(&[endpoint.bind(segment).unwrap()], gather);
    endpoint.put(&team.remote(0, 0).unwrap(), 0, b"hello");
}

fn only_a_bound_segment_is_published(team: &Team, segment: &Segment, gather: &mut TcpGather) {
    team.publish(&[segment], gather); //~ E0308 Binding Segment
}

fn only_a_published_segment_is_a_target(endpoint: &Endpoint, segment: &Segment) {
    endpoint.put(segment, 0, b"hello"); //~ E0308 RemoteSegment
}

fn a_shared_borrow_is_no_sink(endpoint: &Endpoint, remote: &RemoteSegment, bytes: &[u8]) {
    endpoint.get(remote, 0, bytes); //~ E0277 Sink
}
