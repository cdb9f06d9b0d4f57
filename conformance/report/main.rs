//! Tests of `lever matrix` and `lever matrix diff`, mostly on made-up results.

mod attackers;
mod diff;
mod files;
mod history;
mod hostile;
mod matrix;
mod own;
mod shipped;
mod support;
