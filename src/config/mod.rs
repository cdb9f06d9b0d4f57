//! `lever.yaml`, read into valid types.

mod model;

pub use model::*;
