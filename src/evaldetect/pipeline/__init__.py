"""The whole question: is there a swap, where is its detector, and does removing it help?"""
