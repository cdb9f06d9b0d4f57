//! Authentication and authorisation: certificates, tokens, grants and revocations.

pub mod ca;
pub mod caller;
pub mod enrolment;
pub mod keys;
pub mod ledger;
pub mod rules;
