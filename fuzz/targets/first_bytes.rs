//! Fuzzes the checks of a connection's first bytes: the TLS hello, and the head of an HTTP request.

#![no_main]

#[allow(dead_code)]
#[path = "../../src/host/network/proxy/client_hello.rs"]
mod client_hello;
#[path = "../../src/host/network/proxy/http_request.rs"]
mod http_request;

use client_hello::{HelloReader, Progress};
use lever_fuzz::policy;
use lever_fuzz::policy::names::Destination;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    // A hello names the same server however its bytes arrive.
    if let Progress::Names(name) = read_hello(data, 1) {
        assert_eq!(read_hello(data, 509), Progress::Names(name));
    }
    if let Some(request) = request_in(data) {
        let to = Destination::parse("a.test:80", None).unwrap();
        if http_request::check(&request, &to).is_ok() {
            let hosts = Vec::from_iter(request.headers().get_all("host"));
            let named = hosts
                .iter()
                .map(|host| host.to_str().unwrap())
                .chain(request.uri().host());
            for host in named {
                let host = host.split(':').next().unwrap().trim_end_matches('.');
                assert!(host.eq_ignore_ascii_case("a.test"));
            }
            assert_eq!(hosts.len(), 1);
        }
    }
});

fn read_hello(data: &[u8], piece_bytes: usize) -> Progress {
    let mut reader = HelloReader::default();
    let mut steps = data.chunks(piece_bytes).map(|piece| reader.read(piece));
    steps
        .find(|step| *step != Progress::NeedsMore)
        .unwrap_or(Progress::NeedsMore)
}

/// Uses the parser that hyper's server uses.
fn request_in(data: &[u8]) -> Option<hyper::Request<()>> {
    let mut headers = [httparse::EMPTY_HEADER; 16];
    let mut parsed = httparse::Request::new(&mut headers);
    parsed.parse(data).ok()?;
    let mut request = hyper::Request::builder()
        .method(parsed.method?)
        .uri(parsed.path?);
    for header in parsed.headers.iter() {
        request = request.header(header.name, header.value);
    }
    request.body(()).ok()
}
