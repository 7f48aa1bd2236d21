//! TLS and bearer tokens for connections to metasrv.
//!
//! A [`Connector`] holds what a caller shows and whom it trusts. Its files are read again when they change, so
//! certificates and tokens can be replaced while it is in use.
//!
//! ```no_run
//! use metasrv_net::{Connector, TlsOptions, Token};
//!
//! # fn example() -> Result<(), metasrv_net::Error> {
//! let tls = TlsOptions::new("ca.pem").identity("app.pem", "app.key").load()?;
//! let connector = Connector::default().with_tls(tls).with_token(Token::from_file("app.token")?);
//! # Ok(())
//! # }
//! ```
//!
//! A token can be given directly too, and is checked at once:
//!
//! ```
//! use metasrv_net::{Connector, Token};
//!
//! let connector = Connector::default().with_token(Token::new("0f3a9c1e7b5d4f6a8c2e")?);
//! assert!(!format!("{connector:?}").contains("0f3a"));
//! assert!(Token::new("two\nlines").is_err());
//! # Ok::<(), metasrv_net::Error>(())
//! ```

#![warn(missing_docs)]

mod connector;
mod error;
mod file;
mod limits;
mod pem;
mod private;
mod text;
mod tls;
mod token;
mod verify;

pub use connector::{Bearer, Channel, Connector, is_denial};
pub use error::{Error, Result};
pub use tls::{Tls, TlsOptions};
pub use token::Token;

/// What metasrv's listeners, and its connections to etcd and PostgreSQL, are built from. It may change in any release.
#[doc(hidden)]
pub mod internal {
    pub use crate::file::{File, Reloading};
    pub use crate::limits::MAX_TOKEN_BYTES;
    pub use crate::pem::{Identity, provider};
    pub use crate::private::{make_folder_private, make_private};
    pub use crate::text::{not_text, read_text};
    pub use crate::tls::{ClientFiles, speaks_tls};
}
