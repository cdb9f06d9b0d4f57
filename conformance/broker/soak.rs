//! Slow tests that outlast the broker's idle timeouts.

use std::time::Duration;

use crate::support::*;

#[test]
#[ignore = "waits six minutes"]
fn a_pause_longer_than_every_idle_limit_does_not_cut_a_stream() {
    if !seal::enter() {
        return;
    }
    const PAUSE: Duration = Duration::from_secs(330);
    let instance = Instance::start(Mock::new(|_, out| {
        out.begin_events()?;
        std::thread::sleep(PAUSE);
        out.event("data: late\n\n")
    }));
    instance.write_bootstrap("worker");
    let (_gateway, port) = instance.gateway(&[]);
    let mut stream = Connection::plain(port).unwrap();
    stream.request("POST /llm/v1/messages", &[], "{}").unwrap();
    assert_has(&stream.head().unwrap(), "200 OK");
    // Meanwhile, the timeouts must still close an idle connection and a request whose body stalls.
    let (mut idle, mut stalled) = (
        instance.manager().connect().unwrap(),
        instance.manager().connect().unwrap(),
    );
    stalled
        .write("POST /request HTTP/1.1\r\ncontent-length: 2\r\n\r\n{")
        .unwrap();
    std::thread::sleep(PAUSE);
    assert_eq!(stream.chunk().unwrap().unwrap(), "data: late\n\n");
    stalled.reply().unwrap().refused(408, "too-slow");
    idle.assert_broken();
}
