//! Any bytes from a guest's link. The first byte says whether the rest is one frame, or the steps
//! of a TCP connection in one direction or the other.

#![no_main]

mod connection;
mod output;
mod single;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    match data {
        [1, steps @ ..] => connection::run(steps, false),
        [2, steps @ ..] => connection::run(steps, true),
        [_, frame @ ..] => single::run(frame),
        [] => {}
    }
});
