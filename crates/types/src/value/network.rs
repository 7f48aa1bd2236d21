//! The text forms of `inet`, `cidr` and `macaddr`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};

use super::error::{Result, bad_syntax};
use super::{ValueError, all_digits, trim_space};

/// An address and the length of its network prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Network {
    address: IpAddr,
    prefix_bits: u8,
}

fn decimal_byte(text: &str) -> Option<u8> {
    text.parse().ok().filter(|_| all_digits(text))
}

impl Network {
    pub(super) fn parse_inet(text: &str) -> Option<Self> {
        // An IPv4 address may stop early only if its prefix does too.
        Self::parse(text, |octets, prefix| prefix.or(Some(32)).filter(|bits| usize::from(bits / 8) <= octets.len()))
    }

    pub(super) fn parse_cidr(text: &str) -> Result<Self> {
        let network = Self::parse(text, |octets, prefix| prefix.or_else(|| Some(classful_prefix(octets))));
        match network {
            Some(network) if network.masked() == network => Ok(network),
            Some(_) => Err(ValueError::bad_value("cidr value has bits set to right of mask", text)),
            None => Err(bad_syntax("cidr", text)),
        }
    }

    fn parse(text: &str, ipv4_prefix: impl Fn(&[u8], Option<u8>) -> Option<u8>) -> Option<Self> {
        let (address, prefix) = match text.split_once('/') {
            Some((address, prefix)) if address.contains(':') && prefix.len() > 1 && prefix.starts_with('0') => {
                return None;
            }
            Some((address, prefix)) => (address, Some(decimal_byte(prefix)?)),
            None => (text, None),
        };
        let network = if address.contains(':') {
            Self { address: IpAddr::V6(address.parse().ok()?), prefix_bits: prefix.unwrap_or(128) }
        } else {
            let given = address.split('.').map(decimal_byte).collect::<Option<Vec<u8>>>()?;
            let mut octets = [0; 4];
            octets.get_mut(..given.len())?.copy_from_slice(&given);
            Self { address: octets.into(), prefix_bits: ipv4_prefix(&given, prefix)? }
        };
        (network.prefix_bits <= network.address_bits()).then_some(network)
    }

    fn address_bits(self) -> u8 {
        if self.address.is_ipv4() { 32 } else { 128 }
    }

    /// The address, in the high bits.
    fn bits(self) -> u128 {
        match self.address {
            IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
            IpAddr::V6(address) => address.to_bits(),
        }
    }

    /// The network without its host part.
    pub(super) fn masked(self) -> Self {
        let bits = self.bits() & !u128::MAX.checked_shr(self.prefix_bits.into()).unwrap_or(0);
        let address = match self.address {
            IpAddr::V4(_) => Ipv4Addr::from_bits((bits >> 96) as u32).into(),
            IpAddr::V6(_) => Ipv6Addr::from_bits(bits).into(),
        };
        Self { address, ..self }
    }

    pub(super) fn format(self, always_prefix: bool) -> String {
        let address = match self.address {
            // PostgreSQL still prints IPv4-compatible addresses with dots.
            IpAddr::V6(address) if (1 << 16..1 << 32).contains(&address.to_bits()) => {
                format!("::{}", Ipv4Addr::from_bits(address.to_bits() as u32))
            }
            address => address.to_string(),
        };
        let is_host = self.prefix_bits == self.address_bits();
        if is_host && !always_prefix { address } else { format!("{address}/{}", self.prefix_bits) }
    }

    /// Orders by family, then the prefix bit by bit, then the whole address.
    pub(super) fn encode(self, key: &mut Vec<u8>) {
        key.push(self.address_bits());
        key.extend((0..self.prefix_bits.min(128)).map(|index| 1 + (self.bits() << index >> 127) as u8));
        key.push(0);
        key.extend(self.bits().to_be_bytes());
    }
}

/// The prefix of the address's class, widened to cover the octets that were written.
fn classful_prefix(octets: &[u8]) -> u8 {
    let class_bits = match octets {
        [224] => return 4,
        [240..=255, ..] => 32,
        [192..=223, ..] => 24,
        [128..=191, ..] => 16,
        _ => 8,
    };
    class_bits.max(octets.len() as u8 * 8)
}

pub(super) fn parse_mac(text: &str) -> Option<[u8; 6]> {
    let text = trim_space(text);
    let separator = text.chars().find(|c| !c.is_ascii_hexdigit()).unwrap_or(':');
    let groups: Vec<&str> = text.split(separator).collect();
    let widths = match (groups.len(), separator) {
        (6, ':' | '-') => 1..=2,
        (3, '.' | '-') => 4..=4,
        (2, ':' | '-') => 6..=6,
        (1, _) => 12..=12,
        _ => return None,
    };
    let mut address = 0u64;
    for group in groups {
        if !widths.contains(&group.len()) || !group.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return None;
        }
        address = address << (widths.end() * 4) | u64::from_str_radix(group, 16).ok()?;
    }
    address.to_be_bytes()[2..].try_into().ok()
}
