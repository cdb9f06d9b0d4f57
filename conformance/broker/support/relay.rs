//! A TCP relay to one port on loopback, which records each connection.

use std::io::{self, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use super::http::Connection;

pub struct Relay {
    pub port: u16,
    opened: Arc<Mutex<Vec<String>>>,
}

impl Relay {
    pub fn plain(target: u16) -> Self {
        Self::start(target, |_| Ok(String::new()))
    }

    /// Acts as an HTTP proxy that leads every `CONNECT` to `target`, whatever host it names.
    pub fn tunnel(target: u16) -> Self {
        Self::start(target, |mut client| {
            let head = Connection::over(client.try_clone()?).head()?;
            client.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n")?;
            Ok(head)
        })
    }

    /// Returns one item for each connection so far: the head of its `CONNECT` request, or an empty
    /// string.
    pub fn opened(&self) -> Vec<String> {
        self.opened.lock().unwrap().clone()
    }

    fn start(target: u16, greet: fn(&TcpStream) -> io::Result<String>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let relay = Self {
            port: listener.local_addr().unwrap().port(),
            opened: Arc::default(),
        };
        let opened = relay.opened.clone();
        thread::spawn(move || -> io::Result<()> {
            loop {
                let (client, _) = listener.accept()?;
                let head = greet(&client)?;
                opened.lock().unwrap().push(head);
                let server = TcpStream::connect(("127.0.0.1", target))?;
                for (mut from, mut to) in
                    [(client.try_clone()?, server.try_clone()?), (server, client)]
                {
                    to.set_nodelay(true)?;
                    thread::spawn(move || {
                        let _ = io::copy(&mut from, &mut to);
                        to.shutdown(Shutdown::Write)
                    });
                }
            }
        });
        relay
    }
}
