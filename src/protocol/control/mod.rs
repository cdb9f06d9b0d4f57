//! The control protocol: typed requests from the host to the root helper in the guest.
//!
//! A request is one line of JSON. The reply is one line too, and holds a `Result<T, String>`, where
//! `T` is the request's [`Call::Reply`]. Both ends are always the same build of Lever.
//!
//! Guest root can forge any reply. The host reads at most 16 MiB of one, parses it into the type
//! that it asked for, and keeps names from the guest as [`GuestText`].

mod containers;
mod system;

use std::fmt;

use anyhow::{Context, Result, anyhow};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::containers::*;
pub use self::system::*;
use crate::util::text;

const MAX_TEXT_CHARS: usize = 1024;
const MAX_ERROR_LINES: usize = 6;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// The helper does this as root.
    System(SystemRequest),
    /// The helper becomes the run user before it does this.
    Containers(ContainerRequest),
}

/// A request, with the type of its reply.
pub trait Call {
    type Reply: Serialize + DeserializeOwned;
    type Group: Into<Request>;

    fn into_group(self) -> Self::Group;
}

/// Declares an enum of requests, and the reply to each.
macro_rules! requests {
    ($group:ident in $variant:ident { $($request:ident => $reply:ty,)* }) => {
        #[derive(Serialize, Deserialize)]
        pub enum $group {
            $($request($request),)*
        }

        impl $group {
            /// The request's name, for logs. Its fields may hold secrets.
            pub fn name(&self) -> &'static str {
                match self {
                    $(Self::$request(_) => stringify!($request),)*
                }
            }
        }

        impl From<$group> for super::Request {
            fn from(request: $group) -> Self {
                Self::$variant(request)
            }
        }

        $(impl super::Call for $request {
            type Reply = $reply;
            type Group = $group;

            fn into_group(self) -> $group {
                $group::$request(self)
            }
        })*
    };
}
use requests;

impl Request {
    pub fn name(&self) -> &'static str {
        match self {
            Self::System(request) => request.name(),
            Self::Containers(request) => request.name(),
        }
    }
}

/// Reads one reply. An error that the guest reports is cut to a few lines.
pub fn parse_reply<T: DeserializeOwned>(line: &str) -> Result<T> {
    let reply: Result<T, String> = serde_json::from_str(line)
        .map_err(|error| anyhow!(text::clip(&error.to_string(), MAX_TEXT_CHARS)))
        .context("cannot read the guest's answer")?;
    reply.map_err(|error| anyhow!(text::lines(&text::tail(&error, MAX_ERROR_LINES))))
}

/// A name or other short text from the guest. It is one line of bounded length, and safe to print.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String")]
pub struct GuestText(String);

impl From<String> for GuestText {
    fn from(raw: String) -> Self {
        Self(text::one_line(&text::clip(&raw, MAX_TEXT_CHARS)))
    }
}

impl From<&str> for GuestText {
    fn from(raw: &str) -> Self {
        raw.to_owned().into()
    }
}

impl GuestText {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for GuestText {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_whole_reply_of_the_expected_type_is_accepted() {
        assert!(parse_reply::<bool>(r#"{"Ok":true}"#).unwrap());
        let two_replies = "{\"Ok\":true}\n{\"Ok\":false}";
        for wrong in ["", "true", r#"{"Ok":tr"#, r#"{"Ok":"true"}"#, two_replies] {
            let error = parse_reply::<bool>(wrong).unwrap_err();
            assert_eq!(error.to_string(), "cannot read the guest's answer");
        }
    }

    #[test]
    fn text_from_the_guest_is_short_and_cannot_control_a_terminal() {
        let hostile = "\u{1b}[2J\n".repeat(100_000);
        let name = parse_reply::<GuestText>(&json!({"Ok": hostile}).to_string()).unwrap();
        let reported = parse_reply::<bool>(&json!({"Err": hostile}).to_string()).unwrap_err();
        let mistyped = parse_reply::<bool>(&json!({"Ok": hostile}).to_string()).unwrap_err();
        for shown in [
            name.to_string(),
            format!("{reported:#}"),
            format!("{mistyped:#}"),
        ] {
            assert!(shown.len() < 8 * MAX_TEXT_CHARS && !shown.contains('\u{1b}'));
        }
        assert!(!name.as_str().contains('\n'));
    }

    #[test]
    fn an_image_id_cannot_be_an_option_for_podman() {
        let id = |text: &str| parse_reply::<ImageId>(&json!({"Ok": text}).to_string());
        assert!(id(&"a".repeat(64)).is_ok());
        assert!(id("--privileged").is_err() && id(&"-".repeat(64)).is_err());
    }
}
