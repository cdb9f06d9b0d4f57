//! Reads a DNS query, and builds its answer. This does no I/O.

use std::net::Ipv4Addr;

use simple_dns::rdata::{A, RData};
use simple_dns::{CLASS, OPCODE, Packet, PacketFlag, QTYPE, RCODE, ResourceRecord, TYPE};

use crate::policy::names::HostName;

const TTL_SECONDS: u32 = 30;

pub struct Query<'a>(Packet<'a>);

pub enum Answer {
    Address(Ipv4Addr),
    /// The name has no record of the type that was asked for.
    NoData,
    NoSuchName,
    Failure,
}

impl<'a> Query<'a> {
    /// Returns `None` unless `bytes` are a standard query with one question.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let packet = Packet::parse(bytes).ok()?;
        let is_query = !packet.has_flags(PacketFlag::RESPONSE)
            && packet.opcode() == OPCODE::StandardQuery
            && packet.questions.len() == 1;
        is_query.then_some(Self(packet))
    }

    /// `None` if the question is not about a host name. In DNS a label may hold any byte, even a dot.
    pub fn name(&self) -> Option<HostName> {
        let labels = self.0.questions[0].qname.as_bytes();
        let labels =
            labels.map(|label| str::from_utf8(label).ok().filter(|own| !own.contains('.')));
        Option::<Vec<_>>::from_iter(labels)?.join(".").parse().ok()
    }

    pub fn wants_ipv4_address(&self) -> bool {
        self.0.questions[0].qtype == QTYPE::TYPE(TYPE::A)
    }

    pub fn answer(&self, answer: Answer) -> Option<Vec<u8>> {
        let question = &self.0.questions[0];
        let mut reply = new_reply(self.0.id());
        reply.questions.push(question.clone());
        match answer {
            Answer::Address(address) => reply.answers.push(ResourceRecord::new(
                question.qname.clone(),
                CLASS::IN,
                TTL_SECONDS,
                RData::A(A::from(address)),
            )),
            Answer::NoData => {}
            Answer::NoSuchName => *reply.rcode_mut() = RCODE::NameError,
            Answer::Failure => *reply.rcode_mut() = RCODE::ServerFailure,
        }
        reply.build_bytes_vec_compressed().ok()
    }
}

/// Answers what [`Query::parse`] refused, so that its sender does not wait.
pub fn format_error(bytes: &[u8]) -> Option<Vec<u8>> {
    let &[high, low, flags, ..] = bytes else {
        return None;
    };
    let is_response = flags & 0x80 != 0;
    let mut reply = new_reply(u16::from_be_bytes([high, low]));
    *reply.rcode_mut() = RCODE::FormatError;
    reply.build_bytes_vec().ok().filter(|_| !is_response)
}

fn new_reply<'a>(id: u16) -> Packet<'a> {
    let mut reply = Packet::new_reply(id);
    reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
    reply
}

#[cfg(test)]
mod tests {
    use super::*;

    fn query(labels: &[&[u8]], kind: u8) -> Vec<u8> {
        let mut bytes = vec![0xab, 0xcd, 1, 0, 0, 1, 0, 0, 0, 0, 0, 0];
        for label in labels {
            bytes.push(label.len() as u8);
            bytes.extend(*label);
        }
        bytes.extend([0, 0, kind, 0, 1]);
        bytes
    }

    #[test]
    fn the_answer_repeats_the_question_in_its_own_letter_case() {
        let bytes = query(&[b"Api", b"TEST"], 1);
        let parsed = Query::parse(&bytes).unwrap();
        assert_eq!(parsed.name().unwrap().as_str(), "api.test");
        assert!(parsed.wants_ipv4_address());
        let reply = parsed
            .answer(Answer::Address([198, 18, 64, 9].into()))
            .unwrap();
        assert_eq!(reply[..8], [0xab, 0xcd, 0x81, 0x80, 0, 1, 0, 1]);
        assert_eq!(reply[12..bytes.len()], bytes[12..]);
        assert!(reply.ends_with(&[198, 18, 64, 9]));
        assert!(Query::parse(&reply).is_none() && format_error(&reply).is_none());
    }

    #[test]
    fn a_label_cannot_smuggle_a_dot_or_a_line_break() {
        for label in [&b"a.b"[..], b"a\nb", b"a\0", b"\xff"] {
            let bytes = query(&[label, b"test"], 1);
            assert!(Query::parse(&bytes).and_then(|own| own.name()).is_none());
        }
        for other_kind in [28, 64, 65] {
            let bytes = query(&[b"a", b"test"], other_kind);
            assert!(!Query::parse(&bytes).unwrap().wants_ipv4_address());
        }
    }
}
