//! Checks a request's method and reads its JSON body, for both ports.

use hyper::body::Incoming;
use hyper::{Method, Request};
use serde::de::DeserializeOwned;

use crate::host::broker::limits;
use crate::protocol::json::Object;
use crate::protocol::{Reason, Refusal, http};

pub fn expect_method(request: &Request<Incoming>, method: Method) -> Result<(), Refusal> {
    if request.method() != method {
        return Err(Reason::WrongHttpMethod.because(format!("use {method} for this route")));
    }
    Ok(())
}

/// Reads the JSON body of a POST, up to [`limits::SMALL_BODY`]. Ambiguous JSON is refused.
pub async fn read_json_body<T: DeserializeOwned>(request: Request<Incoming>) -> Result<T, Refusal> {
    expect_method(&request, Method::POST)?;
    let body = http::read(request.into_body(), limits::SMALL_BODY).await?;
    Object::parse(&body, &["constraints"])?;
    serde_json::from_slice(&body).map_err(|error| {
        Reason::Malformed.because(format!(
            "the body is not what this route expects: {}",
            crate::util::text::clip(&error.to_string(), 200)
        ))
    })
}
