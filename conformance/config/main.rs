//! Tests of `lever.yaml`, and of the commands that check and create it.

mod accepted;
mod docs;
mod fixture;
mod init;
mod refused;
