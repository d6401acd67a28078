"""What is fitted for each stage: trends, paces, disruptions, and a correction to the risk."""
