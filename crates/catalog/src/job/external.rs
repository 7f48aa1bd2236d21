//! Names of what lies outside the cluster. No refusal here repeats a URL or a secret's name: either may be a password.

use std::fmt;
use std::str::FromStr;

use metasrv_types::{DEFAULT_SCHEMA, NameError, ValueError, quote_identifier, split_name};

use super::{Connection, ExternalName};
use crate::{MAX_FILE_NAME_BYTES, MAX_URL_BYTES};

impl Connection {
    /// Must pass before a task is stored, since even a task that is refused stays in its procedure's record.
    pub fn check(&self) -> Result<(), ValueError> {
        check_url(&self.url)?;
        self.password_secret.as_deref().map_or(Ok(()), check_secret_name)
    }
}

/// Accepts a PostgreSQL URL that holds no password.
pub fn check_url(url: &str) -> Result<(), ValueError> {
    if url.len() > MAX_URL_BYTES {
        return Err(ValueError::invalid(format!("the url is longer than {MAX_URL_BYTES} bytes")));
    }
    let rest = url.strip_prefix("postgres://").or_else(|| url.strip_prefix("postgresql://"));
    if rest.is_some_and(holds_password) {
        return Err(ValueError::invalid(
            "the url holds a password, which would be stored. Put it in a file in each datanode's --secrets-dir, \
             and name that file with password_secret",
        ));
    }
    if rest.is_none_or(|rest| rest.is_empty() || rest.contains(|c: char| c.is_whitespace() || c.is_control())) {
        return Err(ValueError::invalid("the url must have the form postgres://USER@HOST:PORT/DATABASE"));
    }
    Ok(())
}

/// An unescaped password may hold any punctuation, so the credentials are taken to reach to the last `@`.
fn holds_password(rest: &str) -> bool {
    let mut keys = rest.split(['?', '&']).skip(1).filter_map(|parameter| parameter.split('=').next());
    rest.rsplit_once('@').is_some_and(|(credentials, _)| credentials.contains(':'))
        || keys.any(|key| key.contains('%') || key.to_ascii_lowercase().contains("password"))
}

/// Accepts the name of a file that lies directly in the secrets folder.
pub fn check_secret_name(name: &str) -> Result<(), ValueError> {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte));
    if !is_plain || name.starts_with('.') || !(1..=MAX_FILE_NAME_BYTES).contains(&name.len()) {
        return Err(ValueError::invalid(format!(
            "password_secret must name a file in the datanode's --secrets-dir: up to {MAX_FILE_NAME_BYTES} letters, \
             digits, _, - and dots, with no dot first"
        )));
    }
    Ok(())
}

impl fmt::Display for ExternalName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", quote_identifier(&self.schema), quote_identifier(&self.name))
    }
}

impl FromStr for ExternalName {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        match split_name(text)?.as_slice() {
            [name] => Ok(Self { schema: DEFAULT_SCHEMA.to_owned(), name: name.clone() }),
            [schema, name] => Ok(Self { schema: schema.clone(), name: name.clone() }),
            _ => Err(NameError::new(text, "write table or schema.table")),
        }
    }
}
