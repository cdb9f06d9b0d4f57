//! Fuzzes the entries of the lists, and the line with which the guest asks for a host.

#![no_main]

use lever_fuzz::policy::names::{AllowEntry, DenyEntry, Host};
use lever_fuzz::protocol::egress::{opening_line, parse_opening_line};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let text = String::from_utf8_lossy(data);
    if let Ok(entry) = text.parse::<AllowEntry>() {
        assert_eq!(entry.to_string().parse(), Ok(entry));
    }
    if let Ok(entry) = text.parse::<DenyEntry>() {
        assert_eq!(entry.to_string().parse(), Ok(entry));
    }
    let Some(to) = parse_opening_line(data) else {
        return;
    };
    assert_eq!(
        parse_opening_line(opening_line(&to).trim_end().as_bytes()).as_ref(),
        Some(&to)
    );
    if let Host::Name(name) = to.host {
        let is_plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-' | b'_' | b'.');
        assert!(name.as_str().bytes().all(is_plain));
        assert!(
            name.as_str()
                .contains(|c: char| !c.is_ascii_digit() && c != '.')
        );
    }
});
