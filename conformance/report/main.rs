//! `lever matrix` and `lever matrix diff`, on made-up results.

mod diff;
mod files;
mod history;
mod hostile;
mod matrix;
mod support;
