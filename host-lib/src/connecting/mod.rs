//! Finding an agent, and opening a session with it.

#[doc(hidden)]
pub mod connection;
pub mod fork;
pub mod job;
pub mod session;
#[doc(hidden)]
pub mod settings;
pub mod starter;
