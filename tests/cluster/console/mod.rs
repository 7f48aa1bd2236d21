//! The web console, in a real browser and over plain HTTP.

mod alarms;
pub mod api;
pub mod browser;
mod pages;
mod tables;
