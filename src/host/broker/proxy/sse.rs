//! Splits a stream of server-sent events into whole events.

use bytes::BytesMut;

#[derive(Default)]
pub struct Splitter {
    unread: BytesMut,
    /// How many bytes of `unread` were already searched for the end of an event, so that no byte is
    /// searched twice.
    searched: usize,
    #[cfg(test)]
    bytes_examined: usize,
}

impl Splitter {
    pub fn push(&mut self, chunk: &[u8]) {
        self.unread.extend_from_slice(chunk);
    }

    /// The next event, with the blank line that ends it.
    pub fn next_event(&mut self) -> Option<BytesMut> {
        while self.searched < self.unread.len() {
            self.searched += 1;
            #[cfg(test)]
            {
                self.bytes_examined += 1;
            }
            if let [b'\n'] | [b'\r', b'\n'] | [.., b'\n', b'\n'] | [.., b'\n', b'\r', b'\n'] =
                self.unread[..self.searched]
            {
                return Some(self.unread.split_to(std::mem::take(&mut self.searched)));
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_come_out_whole_and_each_byte_is_examined_once() {
        let long = format!("data: {}\n\n", "x".repeat(5000));
        let events = [
            "\n",
            "id: 1\r\ndata: a\r\n\r\n",
            "\r\n",
            &long,
            "data: b\n\r\n",
        ];
        let stream = events.concat() + "data: unfinished\n";
        for size in [1, 2, 3, 1000, stream.len()] {
            let (mut splitter, mut found) = (Splitter::default(), Vec::new());
            for chunk in stream.as_bytes().chunks(size) {
                splitter.push(chunk);
                found.extend(std::iter::from_fn(|| splitter.next_event()));
            }
            assert_eq!(found, events);
            assert_eq!(splitter.bytes_examined, stream.len());
        }
    }
}
