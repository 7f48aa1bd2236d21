//! The web console, in a real browser and over plain HTTP.

mod api;
mod browser;
mod pages;
