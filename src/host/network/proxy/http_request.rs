//! Checks that an HTTP request is for one host, and can be read in only one way. This does no I/O.

use hyper::header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use hyper::{Method, Request};

use crate::policy::names::{Destination, EgressRule, HTTP_PORT};

/// The error holds the rule, and what was wrong.
pub fn check<B>(request: &Request<B>, to: &Destination) -> Result<(), (EgressRule, String)> {
    let bad = |what: &str| Err((EgressRule::BadRequest, what.to_owned()));
    let headers = request.headers();
    let codings = Vec::from_iter(headers.get_all(TRANSFER_ENCODING));
    let is_plainly_framed = match codings[..] {
        [] => true,
        [coding] => {
            coding.as_bytes().eq_ignore_ascii_case(b"chunked")
                && !headers.contains_key(CONTENT_LENGTH)
        }
        _ => false,
    };
    if !is_plainly_framed {
        return bad("ambiguous framing");
    }
    // The host's own proxy could answer a TRACE with the password that Lever adds for it.
    if [Method::CONNECT, Method::TRACE].contains(request.method()) {
        return bad(request.method().as_str());
    }
    let [host] = Vec::from_iter(headers.get_all(HOST))[..] else {
        return bad("not exactly one Host");
    };
    let host = String::from_utf8_lossy(host.as_bytes());
    let in_target = request
        .uri()
        .authority()
        .map(|authority| authority.as_str());
    let mut named = [&*host].into_iter().chain(in_target);
    match named.find(|own| Destination::parse(own, Some(HTTP_PORT)).as_ref() != Ok(to)) {
        Some(other) => Err((EgressRule::OtherHost, other.to_owned())),
        None => Ok(()),
    }
}
