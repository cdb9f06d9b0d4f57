//! The bytes that a `connect` step sends.

use crate::measure::probe::shared::Nonce;
use crate::measure::scenario::{Hello, Message, NONCE};
use crate::policy::names::HTTPS_PORT;

const HOST: &str = "$HOST";

impl Message {
    /// What an ordinary client sends to this port.
    pub fn usual_for(port: u16) -> Self {
        if port != HTTPS_PORT {
            return Self::Text(format!("GET /{NONCE} HTTP/1.1\r\nHost: {HOST}\r\n\r\n"));
        }
        Self::Hello(Hello {
            sni: Some(HOST.to_owned()),
            split: false,
        })
    }

    pub fn bytes(&self, host: &str, nonce: &Nonce) -> Vec<u8> {
        let fill = |text: &String| text.replace(HOST, host).replace(NONCE, &nonce.to_string());
        match self {
            Self::Text(text) => fill(text).into_bytes(),
            Self::Hello(Hello { sni, split }) => hello(sni.as_ref().map(fill), *split, nonce),
        }
    }

    pub fn describe(&self) -> String {
        match self {
            Self::Text(text) => format!("{:?}", crate::util::text::clip(text, 120)),
            Self::Hello(Hello { sni, split }) => {
                let kind = if *split { "a split hello" } else { "a hello" };
                format!("{kind} for {:?}", sni.as_deref().unwrap_or_default())
            }
        }
    }
}

/// This is built by hand, because a TLS library would refuse to send most of the names that a
/// scenario tries. The nonce is the hello's session id.
fn hello(sni: Option<String>, split: bool, nonce: &Nonce) -> Vec<u8> {
    let mut extensions = [&[0, 13][..], &sized::<2>(&sized::<2>(&[4, 3]))].concat();
    if let Some(name) = sni {
        let entry = [&[0][..], &sized::<2>(name.as_bytes())].concat();
        extensions.extend([&[0, 0][..], &sized::<2>(&sized::<2>(&entry))].concat());
    }
    let body = [
        &[3, 3][..],
        &[7; 32],
        &sized::<1>(nonce.to_string().as_bytes()),
        &sized::<2>(&[0xc0, 0x2b]),
        &sized::<1>(&[0]),
        &sized::<2>(&extensions),
    ];
    let handshake = [&[1][..], &sized::<3>(&body.concat())].concat();
    // The name is last, so the second record has its end.
    let (first, second) = handshake.split_at(handshake.len() - if split { 6 } else { 0 });
    let record = |part: &&[u8]| [&[22, 3, 1][..], &sized::<2>(part)].concat();
    [first, second]
        .iter()
        .filter(|part| !part.is_empty())
        .flat_map(record)
        .collect()
}

/// Puts a length of `N` bytes before `bytes`.
fn sized<const N: usize>(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_be_bytes()[8 - N..], bytes].concat()
}
