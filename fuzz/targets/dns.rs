//! Fuzzes the guest's resolver. An answer must have its query's id, and must get no answer itself.

#![no_main]

#[allow(dead_code)]
#[path = "../../src/guest/resolver/query.rs"]
mod query;

use lever_fuzz::policy;
use query::{Answer, Query};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let reply = match Query::parse(data) {
        Some(query) if query.name().is_some() => {
            query.answer(Answer::Address([198, 18, 64, 1].into()))
        }
        Some(query) => query.answer(Answer::NoSuchName),
        None => query::format_error(data),
    };
    if let Some(reply) = reply {
        assert_eq!(reply[..2], data[..2]);
        assert!(reply.len() <= 512);
        assert!(Query::parse(&reply).is_none() && query::format_error(&reply).is_none());
    }
});
